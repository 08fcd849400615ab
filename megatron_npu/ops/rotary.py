"""Rotary position embedding: turn pairs of channels by the given angles."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.ops.cache import once_per_tensor
from megatron_npu.ops.dispatch import takes_npu_kernel


def rotary(x: Tensor, angles: Tensor, *, interleaved: bool = False, scale: float = 1.0) -> Tensor:
    """Rotate x [s, b, heads, d] by angles [s or more, 1 or b, 1, r]; channels past r pass through.

    Channel i pairs with i + r/2 or, if `interleaved`, with its neighbour. YaRN's `scale`
    multiplies the channels that turn.
    """
    width = angles.shape[-1]
    if width < x.shape[-1]:
        turned, rest = x.split([width, x.shape[-1] - width], dim=-1)
        return torch.cat([rotary(turned, angles, interleaved=interleaved, scale=scale), rest], -1)
    cos, sin = _cos_and_sin(angles, len(x), scale, x.dtype)
    if takes_npu_kernel("npu_rotary_mul", x, lambda: _npu_limits(x, cos, interleaved)):
        return _NpuRotary.apply(x, cos, sin, "interleave" if interleaved else "half")
    if cos.requires_grad:
        first, second = _pairs(x, interleaved)
        turned = torch.stack([-second, first], dim=-1 if interleaved else -2).flatten(-2)
        return x * cos + turned * sin
    return _Rotary.apply(x, cos, sin, interleaved)


@once_per_tensor()
def _cos_and_sin(angles: Tensor, length: int, scale: float, dtype: torch.dtype) -> list[Tensor]:
    both = angles[:length].cos(), angles[:length].sin()
    return [(x if scale == 1 else x * scale).to(dtype) for x in both]


def _npu_limits(x: Tensor, cos: Tensor, interleaved: bool) -> dict[str, bool]:
    if x.dim() != 4 or cos.dim() != 4:
        return {"4 dimensions": False}
    length, batch, heads, width = x.shape
    limits = {
        "an even head size below 896": width % 2 == 0 and width < 896,
        "a batch and a head count below 1000": max(batch, heads) < 1000,
        "constant angles, one row per position": not cos.requires_grad and len(cos) == length,
        "angles shared by all heads": cos.shape[2] == 1,
    }
    if interleaved:
        limits["batch * heads below 1000 when interleaved"] = batch * heads < 1000
        limits["angles shared by the batch when interleaved"] = cos.shape[1] == 1
    return limits


def _pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)


class _NpuRotary(torch.autograd.Function):
    """torch_npu's own derivative saves the input, and with it the whole output of the QKV GEMM."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.mode = mode
        return torch.ops.npu.npu_rotary_mul(x, cos, sin, mode)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        # The kernel reads its second operand only for the gradients of the angles.
        grads = torch.ops.npu.npu_rotary_mul_backward(grad, grad, *ctx.saved_tensors, ctx.mode)
        return grads[0], None, None, None


class _Rotary(torch.autograd.Function):
    """Accumulates into its result: no rotated copy of the input, and no activation saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        first, second = _pairs(sin, interleaved)
        return _mix(x, cos, -first, second, interleaved)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        first, second = _pairs(sin, ctx.interleaved)
        return _mix(grad, cos, second, -first, ctx.interleaved), None, None, None


def _mix(x: Tensor, cos: Tensor, to_first: Tensor, to_second: Tensor, interleaved: bool) -> Tensor:
    result = x * cos
    first, second = _pairs(x, interleaved)
    result_first, result_second = _pairs(result, interleaved)
    result_first.addcmul_(second, to_first)
    result_second.addcmul_(first, to_second)
    return result
