"""The files that the survivors of a fault write, each for itself: SAVE/rescue/RUN/iter_N_rank_R.pt.

A run's folder exists from its start to its clean end. It keeps the histories of two runs apart.
"""

import collections
import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megatron_npu.checkpoints.formats.torch_dist import tracked
from megatron_npu.errors import CheckpointError
from megatron_npu.files import atomic_write

FOLDER, _VERSION = "rescue", 1
_NAME = re.compile(r"iter_(\d+)_rank_(\d+)\.pt")


def _path(run: Path, iteration: int, rank: int) -> Path:
    return run / f"iter_{iteration:07}_rank_{rank}.pt"


def write(run: Path, iteration: int, rank: int, content: dict[str, Any]) -> None:
    with atomic_write(_path(run, iteration, rank)) as file:
        torch.save({"version": _VERSION, **content}, file)
        file.flush()
        os.fsync(file.fileno())  # the node may be about to go


class Rescue(NamedTuple):
    iteration: int
    run: Path
    ranks: frozenset[int]

    def read(self, holders: Sequence[int]) -> dict[str, Any] | None:
        """The first whole file among those of a shard's holders."""
        for rank in filter(self.ranks.__contains__, holders):
            try:
                content = torch.load(
                    _path(self.run, self.iteration, rank), "cpu", weights_only=True, mmap=True
                )
            except Exception:  # a damaged file raises anything
                continue
            if content["version"] > _VERSION:
                raise CheckpointError(f"A newer megatron_npu wrote {self.run}. Upgrade.")
            return content
        return None


def runs_in(save: Path) -> list[Path]:
    return sorted(path for path in (save / FOLDER).glob("*") if path.is_dir())


def rescues_of(runs: Sequence[Path]) -> list[Rescue]:
    """The newest first."""
    ranks = collections.defaultdict(set)
    for run in runs:
        for found in filter(None, (_NAME.fullmatch(path.name) for path in run.iterdir())):
            ranks[int(found[1]), run].add(int(found[2]))
    return [Rescue(*key, frozenset(ranks[key])) for key in sorted(ranks, reverse=True)]


def prune(own: Path) -> None:
    """Delete what the last regular checkpoint has passed, and other runs' folders once empty."""
    save = own.parents[1]
    reached = tracked(save).name.removeprefix("iter_")
    for run in runs_in(save):
        for path in list(run.iterdir()):
            if found := _NAME.fullmatch(path.name):
                if reached.isdecimal() and int(found[1]) <= int(reached):
                    path.unlink(missing_ok=True)
            elif run != own:  # half written
                path.unlink(missing_ok=True)
        if run != own:
            with contextlib.suppress(OSError):
                run.rmdir()
