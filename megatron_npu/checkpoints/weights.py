"""Load a checkpoint's weights, and nothing of its training, into a pipeline stage's chunks."""

import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing, parallel_state
from torch import nn

from megatron_npu.checkpoints.formats import legacy, torch_file
from megatron_npu.checkpoints.formats.detection import format_of
from megatron_npu.checkpoints.huggingface.loading import load_shards
from megatron_npu.checkpoints.huggingface.reader import HuggingFaceReader, holds_model
from megatron_npu.checkpoints.saved_arguments import refuse_what_upstream_ignored
from megatron_npu.errors import CheckpointError
from megatron_npu.settings import options

IsWanted = Callable[[str], bool]


def everything(name: str) -> bool:
    return True


def load_any_format(
    chunks: Sequence[nn.Module], folder: Path, is_wanted: IsWanted = everything
) -> None:
    if format_of(folder) != "torch":
        load_weights(chunks, folder, is_wanted)
        return
    for index, chunk in enumerate(chunks):
        load_file(innermost(chunk), folder, index if len(chunks) > 1 else None, is_wanted)


def load_weights(chunks: Sequence[nn.Module], folder: Path, is_wanted: IsWanted) -> None:
    """From a torch_dist checkpoint of any layout, or from a Hugging Face folder."""
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    modules, wanted = [innermost(chunk) for chunk in chunks], {}
    for index, module in enumerate(modules):
        if len(modules) > 1:
            parallel_state.set_virtual_pipeline_model_parallel_rank(index)
        shards = module.sharded_state_dict(metadata=metadata)
        wanted[f"chunk{index}"] = {key: shard for key, shard in shards.items() if is_wanted(key)}
    if holds_model(folder):
        reader = HuggingFaceReader(str(folder))
        loaded = {chunk: load_shards(shards, reader) for chunk, shards in wanted.items()}
    else:
        loaded = dist_checkpointing.load(wanted, str(folder))
    for index, module in enumerate(modules):
        module.load_state_dict(loaded.get(f"chunk{index}", {}), strict=False)


def load_file(
    model: Any, folder: Path, chunk: int | None = None, is_wanted: IsWanted = everything
) -> None:
    """From this rank's file of a torch-format checkpoint, saved under the run's own layout."""
    checkpointing = importlib.import_module("megatron.training.checkpointing")
    own = Path(checkpointing.get_checkpoint_name("", 0)).parent.name
    state = torch_file.read(folder / own / torch_file.RANK_FILE)
    refuse_what_upstream_ignored(state.get("args"), options.parsed_arguments())
    saved = legacy.tensors_in(state.get("model" if chunk is None else f"model{chunk}", {}))
    ours = legacy.tensors_in(model.state_dict_for_save_checkpoint())
    for name in filter(is_wanted, sorted(ours | saved)):
        if name not in ours or name not in saved or ours[name].shape != saved[name].shape:
            raise CheckpointError(
                f"The weights in {folder} do not fit this model, first at {name}. Build it with "
                "the sizes, the parallel layout and the kind of layers that saved them."
            )
        ours[name].copy_(saved[name])


def innermost(chunk: Any) -> Any:
    """The model inside the wrappers for data parallelism and for 16 bits."""
    return innermost(chunk.module) if hasattr(chunk, "module") else chunk
