"""Load a checkpoint's weights, and nothing of its training, into a stage's chunks."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_npu.checkpoints.formats import legacy, torch_file
from megatron_npu.checkpoints.weights import innermost, load_weights
from megatron_npu.errors import CheckpointError
from megatron_npu.settings import options
from megatron_npu.training.legacy_flags import refuse_what_stock_ignored


def load_any_format(chunks: list[Any], folder: Path, is_wanted: Callable[[str], bool]) -> None:
    if not torch_file.holds_files(folder):
        load_weights(chunks, folder, is_wanted)
        return
    for index, chunk in enumerate(chunks):
        load_file(innermost(chunk), folder, index if len(chunks) > 1 else None, is_wanted)


def load_file(
    model: Any,
    folder: Path,
    chunk: int | None = None,
    is_wanted: Callable[[str], bool] = lambda name: True,
) -> None:
    checkpointing = importlib.import_module("megatron.training.checkpointing")
    own = Path(checkpointing.get_checkpoint_name("", 0)).parent.name
    state = torch_file.read(folder / own / torch_file.NAME)
    refuse_what_stock_ignored(state.get("args"), options.parsed_arguments())
    saved = legacy.tensors_in(state.get("model" if chunk is None else f"model{chunk}", {}))
    ours = legacy.tensors_in(model.state_dict_for_save_checkpoint())
    for name in filter(is_wanted, sorted(ours | saved)):
        if name not in ours or name not in saved or ours[name].shape != saved[name].shape:
            raise CheckpointError(
                f"The weights in {folder} do not fit this model, first at {name}. Build it with "
                "the sizes, the parallel layout and the kind of layers that saved them."
            )
        ours[name].copy_(saved[name])
