"""What gloo lacks of NCCL's collectives: averages before torch 2.8, and uneven all-gathers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from megatron_npu.backends.redirect import assign


def add_averages() -> None:
    """Divide first and then sum, so that a collective may still be asynchronous."""
    assign(
        dist,
        all_reduce=_with_average(dist.all_reduce),
        reduce_scatter_tensor=_with_average(dist.reduce_scatter_tensor),
    )


def add_uneven_gathers() -> None:
    """Muon's distributed optimizer gathers whole weights, of which the ranks own unlike amounts."""
    native = dist.all_gather

    @functools.wraps(native)
    def all_gather(tensor_list: Any, tensor: Any, group: Any = None, async_op: bool = False) -> Any:
        if len({each.numel() for each in tensor_list}) == 1:
            return native(tensor_list, tensor, group, async_op)
        tensor_list[dist.get_rank(group)].detach().copy_(tensor)
        owners = dist.get_process_group_ranks(group or dist.group.WORLD)
        for owner, part in zip(owners, tensor_list, strict=True):
            work = dist.broadcast(part, owner, group, async_op=True)
            work.wait()
        return work if async_op else None

    assign(dist, all_gather=all_gather)


def _with_average(native: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(native)

    @functools.wraps(native)
    def collective(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return native(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments
        if given.get("op", ReduceOp.SUM) == ReduceOp.AVG:
            given["op"], ranks = ReduceOp.SUM, dist.get_world_size(given.get("group"))
            if "input" in given:
                given["input"] = given["input"] / ranks
            else:
                given["tensor"].detach().div_(ranks)
        return native(**given)

    return collective
