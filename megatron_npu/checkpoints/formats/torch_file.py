"""Megatron's torch-format checkpoints: a file for each tensor, pipeline and expert rank."""

import argparse
import functools
import hashlib
import re
from pathlib import Path
from typing import Any

import torch

from megatron_npu.checkpoints.formats import inert_pickle, legacy
from megatron_npu.errors import CheckpointError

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


class Files:
    """One iteration's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._read = folder, functools.cache(read)
        first = self._read(min(folder.glob(f"mp_rank_*/{NAME}")))
        self.args: dict[str, Any] = vars(first.get("args") or argparse.Namespace())
        if "num_layers" not in self.args:
            raise CheckpointError(f"{folder} lacks the arguments that Megatron's training saves.")
        if "language_model" in (first.get("model") or first["model0"]):
            self.args["use_legacy_models"] = True  # before 0.8 there was no such flag
        self.version = first.get("checkpoint_version", 0)
        self.chunks = [key for key in first if re.fullmatch(r"model\d*", key)]
        kinds = ("tensor", "pipeline", "expert")
        self.layout = [self.args.get(f"{kind}_model_parallel_size", 1) for kind in kinds]

    def state(self, tensor_rank: int, stage: int, expert_rank: int) -> dict[str, Any]:
        further = zip((stage, expert_rank), self.layout[1:], strict=True)
        name = f"mp_rank_{tensor_rank:02}" + "".join(f"_{n:03}" for n, size in further if size > 1)
        return self._read(self.folder / name / NAME)

    def fingerprint(self) -> str:
        """Of a small tensor that any training changes."""
        tensors = legacy.tensors_in(self.state(0, 0, 0)[self.chunks[0]])
        telling = min(name for name in tensors if name.endswith("linear_proj.weight"))
        return hashlib.sha256(tensors[telling].float().numpy().tobytes()).hexdigest()[:16]
