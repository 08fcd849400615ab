"""Attention sinks from the softmax statistics, for a form of attention that has none of its own.

A sink is one more logit in each softmax, whose weight goes to no value.
"""

from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.ops.attention.spec import Attended, Spec


def attention(form: ModuleType, query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> Tensor:
    """Return the output under `spec.sinks`, from the `forward` and `backward` of `form`."""
    return _WithSinks.apply(query, key, value, spec.sinks, replace(spec, sinks=None), form)


def with_sinks(part: Attended, sinks: Tensor) -> Attended:
    """Return what attention gives with these sinks. It overwrites the output of `part`."""
    maximum = torch.maximum(part.maximum, sinks.to(part.maximum.dtype))
    of_keys = part.total * (part.maximum - maximum).exp()
    total = of_keys + (sinks - maximum).exp()
    output = part.output.contiguous().mul_((of_keys / total)[..., None])
    return Attended(output, maximum, total, part.random_state)


def gradient_of_sinks(grad: Tensor, attended: Attended, sinks: Tensor) -> Tensor:
    along_output = (grad.to(attended.total.dtype) * attended.output).sum(-1)
    return -((sinks - attended.maximum).exp() / attended.total * along_output).sum((0, 1))


class _WithSinks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor,
        spec: Spec,
        form: ModuleType,
    ) -> Tensor:
        output, maximum, total, random_state, _ = with_sinks(
            form.forward(query, key, value, spec), sinks
        )
        ctx.save_for_backward(query, key, value, sinks, output, maximum, total)
        ctx.spec, ctx.form, ctx.random_state = spec, form, random_state
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, maximum, total = ctx.saved_tensors
        attended = Attended(output, maximum, total, ctx.random_state)
        grads = ctx.form.backward(grad, query, key, value, ctx.spec, attended)
        grad_sinks = gradient_of_sinks(grad, attended, sinks) if ctx.needs_input_grad[3] else None
        return *grads, grad_sinks, None, None
