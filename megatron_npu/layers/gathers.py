"""A differentiable all-gather that overlaps with the work before the first use of its result."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup


class Gather:
    """Stacks every rank's `x` along the rows. Until `wait`, `result` has no valid data."""

    def __init__(self, x: Tensor, group: ProcessGroup, *, overlap: bool) -> None:
        self._works: list[dist.Work] = []
        self.result = x if group.size() == 1 else _Start.apply(x, group, self._works)
        if not overlap:
            self.wait()

    def wait(self) -> Tensor:
        """Let the all-gather finish, and return its result."""
        while self._works:
            self._works.pop().wait()
        return self.result


class _Start(torch.autograd.Function):
    """Starts the all-gather and adds its handle to `works`. Backward is a reduce-scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup, works: list[dist.Work]) -> Tensor:
        ctx.group = group
        gathered = x.new_empty(group.size() * len(x), *x.shape[1:])
        # Detached, as some backends write in place when they are waited for.
        target = gathered.data
        works.append(dist.all_gather_into_tensor(target, x.contiguous(), group, async_op=True))
        return gathered

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        share = grad.new_empty(len(grad) // ctx.group.size(), *grad.shape[1:])
        dist.reduce_scatter_tensor(share, grad.contiguous(), group=ctx.group)
        return share, None, None
