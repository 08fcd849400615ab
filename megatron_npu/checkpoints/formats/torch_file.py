"""Read Megatron's torch format, which has a file for each tensor, pipeline and expert rank."""

import argparse
import functools
import hashlib
import itertools
import re
from pathlib import Path
from typing import Any

import torch

from megatron_npu.checkpoints.formats import inert_pickle, legacy
from megatron_npu.checkpoints.formats.detection import RANK_FILE
from megatron_npu.checkpoints.formats.digest import Part, digest_of
from megatron_npu.errors import CheckpointError


def read(path: Path) -> dict[str, Any]:
    """Load one rank's file, with its tensors memory-mapped and without running code in it."""
    try:
        state = torch.load(path, "cpu", pickle_module=inert_pickle, weights_only=False, mmap=True)
    except Exception as error:  # unpickling raises anything
        raise CheckpointError(
            f"{path} is damaged, cut short or missing. Copy it again. ({error!r})"
        ) from None
    if not isinstance(state, dict) or not state.keys() & {"model", "model0"}:
        raise CheckpointError(f"{path} holds no model. Name a checkpoint that Megatron saved.")
    return state


class Files:
    """The files of one iteration.

    `layout` has the sizes of tensor, pipeline and expert parallelism. `chunks` has the keys of the
    model in each file, of which there are several under virtual pipeline parallelism.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._read = functools.cache(read)
        first = self._read(min(folder.glob(f"mp_rank_*/{RANK_FILE}")))
        self.args: dict[str, Any] = vars(first.get("args") or argparse.Namespace())
        if "num_layers" not in self.args:
            raise CheckpointError(f"{folder} lacks the arguments that Megatron's training saves.")
        self.version = first.get("checkpoint_version", 0)
        self.chunks = [key for key in first if re.fullmatch(r"model\d*", key)]
        if "language_model" in first[self.chunks[0]]:
            self.args["use_legacy_models"] = True  # before 0.8 there was no such flag
        kinds = ("tensor", "pipeline", "expert")
        self.layout = [self.args.get(f"{kind}_model_parallel_size", 1) for kind in kinds]

    def state(self, tensor_rank: int, stage: int, expert_rank: int) -> dict[str, Any]:
        """Return what the rank with these coordinates saved."""
        _, stages, expert_ranks = self.layout
        name = f"mp_rank_{tensor_rank:02}"
        if stages > 1:
            name += f"_{stage:03}"
        if expert_ranks > 1:
            name += f"_{expert_rank:03}"
        return self._read(self.folder / name / RANK_FILE)

    def fingerprint(self) -> str:
        """Hash one tensor, as a first and quick test of whether this is an adapter's base."""
        tensors = legacy.tensors_in(self.state(0, 0, 0)[self.chunks[0]])
        first = min(name for name in tensors if name.endswith("linear_proj.weight"))
        return hashlib.sha256(tensors[first].float().numpy().tobytes()).hexdigest()[:16]

    def digest(self) -> str:
        """Hash every kind of weight, from the files of the first tensor and expert rank."""
        parts = []
        for stage, chunk in itertools.product(range(self.layout[1]), self.chunks):
            for name, tensor in legacy.tensors_in(self.state(0, stage, 0)[chunk]).items():
                parts.append(Part(name, tensor.nbytes, tensor.contiguous))
        return digest_of(parts)
