"""Process groups for a module whose parallel layout differs from the global one."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy
import torch.distributed as dist
from torch.distributed import ProcessGroup

from megatron_npu import compat

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection


_DIMENSIONS = ["tp", "cp", "replica", "run", "pp"]


class Grid:
    """All ranks, cut into runs of `run` consecutive ones. A run holds whole replicas of a module.

    Within this rank's run, `replicas` are the ranks with other samples, and `holders` those with
    other samples or other positions. All ranks must build and use a grid in the same order, because
    creating a process group is a collective.
    """

    def __init__(self, tp: int, cp: int, run: int) -> None:
        sizes = [tp, cp, run // (tp * cp), dist.get_world_size() // run, 1]
        self._ranks = numpy.arange(dist.get_world_size()).reshape(sizes, order="F")
        self._groups: dict[tuple[str, ...], ProcessGroup] = {}
        self.cp = cp
        self.context_rank = dist.get_rank() // tp % cp
        self.replicas = self._group("replica")
        self.holders = self._group("cp", "replica")

    def model_groups(self) -> ProcessGroupCollection:
        """Return the groups in the collection that Megatron's modules keep."""
        return compat.group_collection(self._named())

    def arguments_for(self, function: Callable[..., Any]) -> dict[str, Any]:
        """Return the groups as the keywords by which Megatron's `function` takes them."""
        return compat.group_keywords(function, self._named())

    def _group(self, *dimensions: str) -> ProcessGroup:
        if dimensions not in self._groups:
            axes = [_DIMENSIONS.index(name) for name in dimensions]
            size = math.prod(self._ranks.shape[axis] for axis in axes)
            rows = numpy.moveaxis(self._ranks, axes, range(-len(axes), 0)).reshape(-1, size)
            group, _ = dist.new_subgroups_by_enumeration(numpy.sort(rows).tolist())
            self._groups[dimensions] = group
        return self._groups[dimensions]

    def _named(self) -> dict[str, ProcessGroup | None]:
        """The groups by Megatron's names. The module has no pipeline or expert parallelism."""
        alone = self._group("pp")
        tensor = self._group("tp")
        data = self._group("cp", "replica", "run")
        return {
            **dict.fromkeys(("pp", "ep"), alone),
            **dict.fromkeys(("tp", "mp", "expt_tp", "tp_ep", "tp_ep_pp"), tensor),
            **dict.fromkeys(("dp_cp", "intra_dp_cp", "expt_dp", "intra_expt_dp"), data),
            **dict.fromkeys(("tp_dp_cp", "intra_dist_opt"), self._group(*_DIMENSIONS)),
            **dict.fromkeys(("embd", "pos_embd", "hcp"), None),
            "cp": self._group("cp"),
            "tp_cp": self._group("tp", "cp"),
            "dp": self._group("replica", "run"),
        }
