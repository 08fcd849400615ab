"""RMSNorm over the last dimension: weight * x / sqrt(mean(x^2) + eps)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.ops.dispatch import accumulation_type, takes_npu_kernel
from megatron_npu.ops.main_grad import main_grad_of


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, fused: bool = True) -> Tensor:
    """Return the normalized input, from a fused form or, unless `fused`, from PyTorch's."""
    if fused and takes_npu_kernel("npu_rms_norm", x, lambda: _npu_limits(x, weight)):
        if main_grad_of(weight) is None or not torch.is_grad_enabled():
            return torch.ops.npu.npu_rms_norm(x, weight, eps)[0]
        return _NpuRMSNorm.apply(x, weight, eps)
    if not fused or x.device.type == "cuda":  # on CUDA this is PyTorch's own fused kernel
        return F.rms_norm(x, weight.shape, weight, eps)
    return _RMSNorm.apply(x, weight, eps)


def _npu_limits(x: Tensor, weight: Tensor) -> dict[str, bool]:
    return {
        "2 to 8 dimensions": 2 <= x.dim() <= 8,
        "a weight in fp32 or in the input's dtype": weight.dtype in (x.dtype, torch.float32),
    }


class _NpuRMSNorm(torch.autograd.Function):
    """The kernel gives the weight's gradient in fp32, which is how `main_grad` wants it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        output, rstd = torch.ops.npu.npu_rms_norm(x, weight, eps)
        ctx.save_for_backward(x, weight, rstd)
        ctx.main_grad = main_grad_of(weight)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad_x, grad_weight = torch.ops.npu.npu_rms_norm_backward(grad, *ctx.saved_tensors)
        ctx.main_grad.add_(grad_weight)
        return grad_x, None, None


class _RMSNorm(torch.autograd.Function):
    """Saves the input and one number per row, where autograd would save three fp32 copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=accumulation_type(x))
        rstd = norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, rstd)
        return (x * rstd).mul_(weight).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, rstd = ctx.saved_tensors
        width, gain = x.shape[-1], weight.to(rstd.dtype)
        normalized = x * rstd
        product = grad * normalized
        grad_weight = product.reshape(-1, width).sum(0)
        projection = (product @ gain).unsqueeze(-1)
        grad_x = normalized.mul_(projection / -width).addcmul_(grad, gain).mul_(rstd)
        return grad_x.to(x.dtype), grad_weight.to(weight.dtype), None
