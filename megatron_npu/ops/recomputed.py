"""Keep only a function's inputs for backward, and compute the rest again there.

PyTorch's reentrant checkpoint refuses `autograd.grad`. Its other one builds the whole graph in
forward too, and fails in a rehearsal.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks


def recomputed(function: Callable[..., Any], *inputs: Tensor | None) -> Any:
    """Return `function(*inputs)`: one tensor or a tuple. It must draw no random numbers."""
    return _Recomputed.apply(function, *inputs)


def saving_in_place() -> saved_tensors_hooks:
    """For a graph that is used at once, whose tensors an offloading layer must not take."""
    return saved_tensors_hooks(Tensor.detach, lambda x: x)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], *inputs: Tensor | None) -> Any:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        pairs = list(zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True))
        inputs = [x.detach().requires_grad_() if is_needed else x for x, is_needed in pairs]
        with torch.enable_grad():
            outputs = ctx.function(*inputs)
        needed = [x for x, (_, is_needed) in zip(inputs, pairs, strict=True) if is_needed]
        found = iter(torch.autograd.grad(outputs, needed, grads))
        return None, *(next(found) if is_needed else None for _, is_needed in pairs)
