"""SwiGLU: silu(first half) * second half, along the last dimension."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.ops.dispatch import takes_npu_kernel


def swiglu(x: Tensor) -> Tensor:
    """Return the SwiGLU of x [..., 2h], as [..., h]. Only the input is saved for backward."""
    if x.shape[-1] % 2:
        raise ValueError(f"SwiGLU needs an even last dimension, not {x.shape[-1]}.")
    if takes_npu_kernel("npu_swiglu", x, lambda: {"at most 8 dimensions": x.dim() <= 8}):
        return _NpuSwiGLU.apply(x.contiguous())
    return _SwiGLU.apply(x)


class _NpuSwiGLU(torch.autograd.Function):
    """torch_npu's own derivative would hand the kernel a gradient that is not contiguous."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return torch.ops.npu.npu_swiglu(x, -1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.ops.npu.npu_swiglu_backward(grad.contiguous(), *ctx.saved_tensors, -1)


class _SwiGLU(torch.autograd.Function):
    """Saves only the input, and writes both halves of the gradient in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        gate, up = x.chunk(2, -1)
        return F.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        gate, up = x.chunk(2, -1)
        grad_x = torch.empty_like(x)
        grad_gate, grad_up = grad_x.chunk(2, -1)
        torch.ops.aten.silu_backward(torch.mul(grad, up, out=grad_gate), gate, grad_input=grad_gate)
        torch.ops.aten.silu(gate, out=grad_up).mul_(grad)
        return grad_x
