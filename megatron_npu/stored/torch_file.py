"""Megatron's torch-format checkpoints: a file for each tensor, pipeline and expert rank."""

from pathlib import Path
from typing import Any

import torch

from megatron_npu.errors import CheckpointError
from megatron_npu.stored import inert_pickle

NAME = "model_optim_rng.pt"


def holds_files(folder: Path) -> bool:
    return any(folder.glob(f"mp_rank_*/{NAME}"))


def read(path: Path) -> dict[str, Any]:
    """Tensors are mapped and not read. Nothing that the file names is run."""
    try:
        state = torch.load(path, "cpu", pickle_module=inert_pickle, weights_only=False, mmap=True)
    except Exception as error:  # unpickling raises anything
        raise CheckpointError(f"{path} is damaged or missing: {error!r}") from None
    if not isinstance(state, dict) or not state.keys() & {"model", "model0"}:
        raise CheckpointError(f"{path} holds no model. Name a checkpoint that Megatron saved.")
    return state
