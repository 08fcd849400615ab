"""Load a torch_dist checkpoint's weights, and nothing of its training, into a stage's chunks."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing, parallel_state


def load_weights(chunks: Sequence[Any], folder: Path, is_wanted: Callable[[str], bool]) -> None:
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    modules, wanted = [innermost(chunk) for chunk in chunks], {}
    for index, module in enumerate(modules):
        if len(modules) > 1:
            parallel_state.set_virtual_pipeline_model_parallel_rank(index)
        shards = module.sharded_state_dict(metadata=metadata)
        wanted[f"chunk{index}"] = {key: shard for key, shard in shards.items() if is_wanted(key)}
    loaded = dist_checkpointing.load(wanted, str(folder))
    for index, module in enumerate(modules):
        module.load_state_dict(loaded.get(f"chunk{index}", {}), strict=False)


def innermost(chunk: Any) -> Any:
    return innermost(chunk.module) if hasattr(chunk, "module") else chunk
