"""Attention that reports the largest scores of its heads, which its softmax has found anyway."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.ops.attention.spec import Attended, Spec


def attention(form: ModuleType, query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> Tensor:
    """Return the output, from the `forward` and `backward` of `form`."""
    return _Watched.apply(query, key, value, spec, form)


def forward(form: ModuleType, query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> Attended:
    attended = form.forward(query, key, value, spec)
    if spec.watch is not None:
        spec.watch(attended.maximum.amax((0, 1)))
    return attended


class _Watched(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, spec: Spec, form: ModuleType
    ) -> Tensor:
        output, maximum, total, random_state, _ = forward(form, query, key, value, spec)
        ctx.save_for_backward(query, key, value, output, maximum, total)
        ctx.spec, ctx.form, ctx.random_state = spec, form, random_state
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, maximum, total = ctx.saved_tensors
        attended = Attended(output, maximum, total, ctx.random_state)
        return *ctx.form.backward(grad, query, key, value, ctx.spec, attended), None, None
