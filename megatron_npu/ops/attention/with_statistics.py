"""Differentiable attention from a form's `forward` and `backward`, which give its statistics.

The softmax's statistics also yield the heads' largest scores for `spec.watch`, and the sinks of a
form that has none of its own.
"""

from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.ops.attention.sinks import gradient_of_sinks, with_sinks
from megatron_npu.ops.attention.spec import Attended, Spec


def attention(form: ModuleType, query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> Tensor:
    """Return attention's output, as `form` computes it."""
    return _Attention.apply(query, key, value, spec.sinks, replace(spec, sinks=None), form)


def forward(form: ModuleType, query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> Attended:
    """Run `form` outside autograd, and report the heads' largest scores."""
    attended = form.forward(query, key, value, spec)
    if spec.watch is not None:
        spec.watch(attended.maximum.amax((0, 1)))
    return attended


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        spec: Spec,
        form: ModuleType,
    ) -> Tensor:
        attended = forward(form, query, key, value, spec)
        if sinks is not None:
            attended = with_sinks(attended, sinks)
        output, maximum, total, ctx.random_state, _ = attended
        ctx.save_for_backward(query, key, value, sinks, output, maximum, total)
        ctx.spec, ctx.form = spec, form
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, maximum, total = ctx.saved_tensors
        attended = Attended(output, maximum, total, ctx.random_state)
        grads = ctx.form.backward(grad, query, key, value, ctx.spec, attended)
        grad_sinks = gradient_of_sinks(grad, attended, sinks) if ctx.needs_input_grad[3] else None
        return *grads, grad_sinks, None, None
