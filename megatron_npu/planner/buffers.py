"""The device memory that HCCL holds for a layout, outside PyTorch's allocator."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from megatron_npu.planner.layout import Layout
from megatron_npu.planner.profile import Model

DEFAULT_MEGABYTES = 200
_PAIR_MEGABYTES = 20  # of a communicator for single sends between two ranks


def used_groups(layout: Layout, model: Model) -> list[str]:
    """Return the groups of several ranks on which Megatron's training runs a collective."""
    tp, pp, dp, ep = layout.tp, layout.pp, layout.dp, layout.ep
    sizes = {
        "world": tp * pp * dp,
        "tp": tp,
        "pp": pp,
        "mp": tp * pp,
        "dp_cp": dp,
        "embd": pp if model.is_tied else 1,
        "intra_dist_opt_instance": tp * pp * dp if layout.distributed_optimizer else 1,
    }
    if layout.has_experts:
        sizes |= {
            "tp_cp": tp,
            "tp_ep_mp": tp * ep,
            "ep_tp": tp if model.dispatcher != "allgather" else 1,
            "ep": ep if model.dispatcher != "allgather" else 1,
            "ep_dp": dp // ep if ep > 1 else 1,
            "tp_ep_pp": ep if not layout.distributed_optimizer else 1,
        }
    return [name for name, size in sizes.items() if size > 1]


@dataclass(frozen=True)
class Buffers:
    """The sizes in MB of HCCL_BUFFSIZE, and of --hccl-group-buffer."""

    default: int = DEFAULT_MEGABYTES
    by_group: Mapping[str, int] = field(default_factory=dict)

    def bytes_of(self, layout: Layout, model: Model) -> int:
        """Each communicator holds its buffer twice."""
        if not self.default:
            return 0
        sizes = [self.by_group.get(name, self.default) for name in used_groups(layout, model)]
        if layout.chunks > 1:  # virtual stages send to each neighbour alone
            sizes += [_PAIR_MEGABYTES] * 2
        return 2 * sum(sizes) * 2**20
