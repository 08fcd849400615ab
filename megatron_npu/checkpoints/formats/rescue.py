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

from megatron_npu.checkpoints.formats.torch_dist import iteration_of, tracked
from megatron_npu.errors import CheckpointError
from megatron_npu.files import atomic_write

FOLDER, _VERSION = "rescue", 1
_NAME = re.compile(r"iter_(\d+)_rank_(\d+)\.pt")


def _path(run: Path, iteration: int, rank: int) -> Path:
    return run / f"iter_{iteration:07}_rank_{rank}.pt"


def write(run: Path, iteration: int, rank: int, content: dict[str, Any]) -> None:
    """Write one rank's file, which appears only once it is complete and on the disk."""
    with atomic_write(_path(run, iteration, rank)) as file:
        torch.save({"version": _VERSION, **content}, file)
        file.flush()
        os.fsync(file.fileno())  # the node may be about to go


class Rescue(NamedTuple):
    """The files that the ranks of one run wrote after one iteration."""

    iteration: int
    run: Path
    ranks: frozenset[int]

    def read(self, holders: Sequence[int]) -> dict[str, Any] | None:
        """Load the first intact file among those of the ranks that held copies of one shard."""
        for rank in holders:
            if rank not in self.ranks:
                continue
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
    """Return the folder of each run under `--save` that has not ended cleanly."""
    return sorted(path for path in (save / FOLDER).glob("*") if path.is_dir())


def rescues_of(runs: Sequence[Path]) -> list[Rescue]:
    """Return the rescues in these runs' folders, the latest iteration first."""
    ranks = collections.defaultdict(set)
    for run in runs:
        for path in run.iterdir():
            if found := _NAME.fullmatch(path.name):
                iteration, rank = int(found[1]), int(found[2])
                ranks[iteration, run].add(rank)
    return [Rescue(*key, frozenset(ranks[key])) for key in sorted(ranks, reverse=True)]


def prune(own: Path) -> None:
    """Delete what the last regular checkpoint has passed, and other runs' folders once empty."""
    save = own.parents[1]
    reached = iteration_of(tracked(save))
    for run in runs_in(save):
        for path in list(run.iterdir()):
            if found := _NAME.fullmatch(path.name):
                if reached is not None and int(found[1]) <= reached:
                    path.unlink(missing_ok=True)
            elif run != own:  # half written
                path.unlink(missing_ok=True)
        if run != own:
            with contextlib.suppress(OSError):
                run.rmdir()
