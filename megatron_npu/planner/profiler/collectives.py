"""Time the collectives among a node's ranks, and among the nodes."""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist

from megatron_npu.planner.profile import Link
from megatron_npu.planner.profiler.meters import medians, timed

_SIZES = [1 << bits for bits in (12, 16, 18, 20, 22, 24, 26)]
_MOST_REPEATS = 10


def measure_links(ranks_per_node: int, repeats: int) -> dict[str, Link]:
    """Measure the links "within" a node and "between" nodes, as far as this job has them."""
    nodes = torch.arange(dist.get_world_size(), device="cpu").view(-1, ranks_per_node)
    links = {}
    for kind, groups in (("within", nodes), ("between", nodes.t())):
        if groups.shape[1] > 1:
            group, _ = dist.new_subgroups_by_enumeration(groups.tolist())
            links[kind] = _measure(group, repeats)
    return links


def _measure(group: dist.ProcessGroup, repeats: int) -> Link:
    unit = 4 * group.size()  # one fp32 value for each rank
    sizes = [size // unit * unit for size in _SIZES if size >= unit]
    seconds: dict[str, list[float]] = {}
    for size in sizes:
        collectives = _collectives(group, size)
        run = functools.partial(timed, *collectives.values())
        times = medians(run, warm_up=1, repeats=min(repeats, _MOST_REPEATS))
        for name, time in zip(collectives, times, strict=True):
            seconds.setdefault(name, []).append(time)
    return Link(group.size(), sizes, seconds)


def _collectives(group: dist.ProcessGroup, size: int) -> dict[str, Callable[[], object]]:
    whole, other = torch.zeros(2, size // 4, device="cuda")
    share = whole.chunk(group.size())[group.rank()]

    def send() -> None:
        peer = group.rank() ^ 1  # each even rank sends to the next one
        if peer < group.size():
            transfer = dist.recv if group.rank() % 2 else dist.send
            transfer(whole, dist.get_global_rank(group, peer), group)

    return {
        "all_reduce": lambda: dist.all_reduce(whole, group=group),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(share, whole, group=group),
        "all_gather": lambda: dist.all_gather_into_tensor(whole, share, group=group),
        "all_to_all": lambda: dist.all_to_all_single(other, whole, group=group),
        "send": send,
    }
