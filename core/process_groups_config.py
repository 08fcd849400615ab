"""Process groups for a module whose layout is not `parallel_state`'s, from Megatron 0.14."""

import functools
from typing import Any

import torch.distributed as dist

from megatron_npu.patching.signatures import taken_by

_DIMENSIONS = ["tp", "cp", "replica", "run", "pp"]


class Grid:
    """All ranks, cut into runs of consecutive ones. A run holds whole replicas of the module."""

    def __init__(self, tp: int, cp: int, run: int) -> None:
        from megatron.core.hyper_comm_grid import HyperCommGrid

        shape = [tp, cp, run // (tp * cp), dist.get_world_size() // run, 1]
        grid = HyperCommGrid(shape, _DIMENSIONS)
        self._group = functools.cache(lambda *dimensions: grid.create_pg(list(dimensions)))
        self.cp, self.context_rank = cp, dist.get_rank() // tp % cp
        # Within a run: the ranks with other samples, and those with other samples or positions.
        self.replicas, self.holders = self._group("replica"), self._group("cp", "replica")

    def _named(self) -> dict[str, Any]:
        group = self._group
        alone, tensor, data = group("pp"), group("tp"), group("cp", "replica", "run")
        return {
            **dict.fromkeys(("pp", "ep"), alone),
            **dict.fromkeys(("tp", "mp", "expt_tp", "tp_ep", "tp_ep_pp"), tensor),
            **dict.fromkeys(("dp_cp", "intra_dp_cp", "expt_dp", "intra_expt_dp"), data),
            **dict.fromkeys(("tp_dp_cp", "intra_dist_opt"), group(*_DIMENSIONS)),
            **dict.fromkeys(("embd", "pos_embd", "hcp")),
            "cp": group("cp"),
            "tp_cp": group("tp", "cp"),
            "dp": group("replica", "run"),
        }

    def _collection(self, older_class: str) -> Any:
        from megatron.core import process_groups_config as module

        kind = getattr(module, "ProcessGroupCollection", None) or getattr(module, older_class)
        collection, named = kind(), self._named()
        vars(collection).update({name: named.get(name) for name in kind.__dataclass_fields__})
        return collection

    def model_groups(self) -> Any:
        return self._collection("ModelCommProcessGroups")

    def arguments_for(self, function: Any) -> dict[str, Any]:
        """The groups, under the names by which this release's `function` takes them."""
        return taken_by(
            function,
            pg_collection=self.model_groups(),
            model_comm_pgs=self.model_groups(),
            grad_comm_pgs=self._collection("GradCommProcessGroups"),
            grad_finalize_pgs=self._collection("GradFinalizeProcessGroups"),
        )
