"""SwiGLU: silu(first half) * second half, along the last dimension."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.ops.dispatch import takes_npu_kernel


def swiglu(x: Tensor, bias: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
    """Return the SwiGLU of x [..., 2h] + `bias`, as [..., h], times the rows' `weights` [..., 1].

    Only the inputs are saved for backward.
    """
    if x.shape[-1] % 2:
        raise ValueError(f"SwiGLU needs an even last dimension, not {x.shape[-1]}.")
    on_npu = takes_npu_kernel("npu_swiglu", x, lambda: {"at most 8 dimensions": x.dim() <= 8})
    return _SwiGLU.apply(x.contiguous() if on_npu else x, bias, weights, on_npu)


class _SwiGLU(torch.autograd.Function):
    """torch_npu's own derivative would hand its kernel a gradient that is not contiguous."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, weights: Tensor | None, on_npu: bool
    ) -> Tensor:
        ctx.save_for_backward(x, bias, weights)
        ctx.on_npu = on_npu
        output = _forward(x if bias is None else x + bias, on_npu)
        return output if weights is None else output.mul_(weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, bias, weights = ctx.saved_tensors
        x = x if bias is None else x + bias
        grad_weights = None
        if ctx.needs_input_grad[2]:
            products = _forward(x, ctx.on_npu)
            if x.dtype == torch.float16:  # in which a scaled loss's products would overflow
                products = products.to(weights.dtype)
            products.mul_(grad)
            grad_weights = products.sum(-1, keepdim=True, dtype=weights.dtype)
            del products
        if weights is not None:
            grad = torch.mul(grad, weights, out=grad.new_empty(grad.shape))
        grad_x = _backward(grad, x, ctx.on_npu)
        grad_bias = grad_x.sum_to_size(bias.shape) if ctx.needs_input_grad[1] else None
        return grad_x, grad_bias, grad_weights, None


def _forward(x: Tensor, on_npu: bool) -> Tensor:
    if on_npu:
        return torch.ops.npu.npu_swiglu(x, -1)
    gate, up = x.chunk(2, -1)
    return F.silu(gate).mul_(up)


def _backward(grad: Tensor, x: Tensor, on_npu: bool) -> Tensor:
    """The PyTorch form writes both halves of the gradient in place."""
    if on_npu:
        return torch.ops.npu.npu_swiglu_backward(grad.contiguous(), x, -1)
    gate, up = x.chunk(2, -1)
    grad_x = torch.empty_like(x)
    grad_gate, grad_up = grad_x.chunk(2, -1)
    torch.ops.aten.silu_backward(torch.mul(grad, up, out=grad_gate), gate, grad_input=grad_gate)
    torch.ops.aten.silu(gate, out=grad_up).mul_(grad)
    return grad_x
