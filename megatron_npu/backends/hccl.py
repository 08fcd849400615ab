"""Reductions that HCCL lacks: gather the operands' bytes, and reduce them on the host.

Megatron needs this for its fp64 timestamps, which fp32 would round to 128 seconds. It is exact
and synchronous, and costs memory in proportion to the group, so it suits small tensors.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from megatron_npu.backends.redirect import assign

_BITWISE = (
    (ReduceOp.BAND, torch.bitwise_and),
    (ReduceOp.BOR, torch.bitwise_or),
    (ReduceOp.BXOR, torch.bitwise_xor),
)
_COMBINE = (
    (ReduceOp.SUM, torch.add),
    (ReduceOp.AVG, torch.add),
    (ReduceOp.PRODUCT, torch.mul),
    (ReduceOp.MIN, torch.minimum),
    (ReduceOp.MAX, torch.maximum),
    *_BITWISE,
)


class _Finished(dist.Work):
    def wait(self, timeout: object = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


def add_missing_reductions() -> None:
    """Wrap torch.distributed's reductions so that they also take what HCCL refuses."""
    assign(
        dist,
        all_reduce=_completed(dist.all_reduce, _all_reduce),
        reduce=_completed(dist.reduce, _reduce),
        reduce_scatter_tensor=_completed(dist.reduce_scatter_tensor, _reduce_scatter_tensor),
    )


def _completed(native: Callable[..., Any], substitute: Callable[..., Any]) -> Callable[..., Any]:
    """Return a collective that tries `substitute`, and `native` if that gives NotImplemented."""

    @functools.wraps(native)
    def collective(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            result = substitute(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return native(*args, **kwargs)

    return collective


def _all_reduce(
    tensor: torch.Tensor,
    op: Any = ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    if not _hccl_lacks(tensor, op, group):
        return NotImplemented
    return _deliver(tensor, _reduce_on_host(tensor, op, group), async_op)


def _reduce(
    tensor: torch.Tensor,
    dst: int | None = None,
    op: Any = ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Any:
    if not _hccl_lacks(tensor, op, group):
        return NotImplemented
    result = _reduce_on_host(tensor, op, group)
    is_root = dist.get_rank() == dst or dist.get_rank(group) == group_dst
    return _deliver(tensor, result if is_root else tensor, async_op)


def _reduce_scatter_tensor(
    output: torch.Tensor,
    input: torch.Tensor,
    op: Any = ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    if not _hccl_lacks(input, op, group, also=(torch.bool, torch.uint8)):
        return NotImplemented
    shards = _reduce_on_host(input, op, group).view(dist.get_world_size(group), *output.shape)
    return _deliver(output, shards[dist.get_rank(group)], async_op)


def _hccl_lacks(
    tensor: torch.Tensor,
    op: Any,
    group: dist.ProcessGroup | None,
    also: tuple[torch.dtype, ...] = (),
) -> bool:
    if tensor.device.type != "npu" or group == dist.GroupMember.NON_GROUP_MEMBER:
        return False
    return tensor.dtype in (torch.float64, *also) or any(op == kind for kind, _ in _BITWISE)


def _reduce_on_host(tensor: torch.Tensor, op: Any, group: dist.ProcessGroup | None) -> torch.Tensor:
    size = dist.get_world_size(group)
    # int8 is a dtype that HCCL's all_gather takes by every account.
    mine = tensor.detach().cpu().reshape(-1).view(torch.int8).to(tensor.device)
    gathered = mine.new_empty(size * mine.numel())
    dist.all_gather_into_tensor(gathered, mine, group=group)
    operands = gathered.cpu().view(tensor.dtype).view(size, *tensor.shape)
    combine = next((function for kind, function in _COMBINE if op == kind), None)
    if combine is None:
        raise NotImplementedError(f"HCCL cannot reduce {tensor.dtype} with {op}; use SUM.")
    result = functools.reduce(combine, operands.unbind())
    return result / size if op == ReduceOp.AVG else result


def _deliver(destination: torch.Tensor, result: torch.Tensor, async_op: bool) -> dist.Work | None:
    destination.detach().copy_(result)
    return _Finished() if async_op else None
