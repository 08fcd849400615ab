"""Exact GELU, and GeGLU. On an NPU `F.gelu` computes the tanh form, whatever it is asked for."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.ops.dispatch import accumulation_type, takes_npu_kernel


def exact_gelu(x: Tensor, *, fused: bool = True) -> Tensor:
    """Return GELU in its erf form, on every device."""
    if fused and takes_npu_kernel("npu_gelu", x, lambda: {"at most 8 dimensions": x.dim() <= 8}):
        return torch.ops.npu.npu_gelu(x, approximate="none")
    if x.device.type != "npu":
        return F.gelu(x)
    wide = x.to(accumulation_type(x))
    return (wide * 0.5 * (1 + torch.erf(wide * math.sqrt(0.5)))).to(x.dtype)


def geglu(x: Tensor, *, tanh: bool, fused: bool = True) -> Tensor:
    """Return gelu(first half) * second half, along the last dimension."""
    if fused and takes_npu_kernel("npu_geglu", x, lambda: {"at most 8 dimensions": x.dim() <= 8}):
        return torch.ops.npu.npu_geglu(x, -1, int(tanh), True)[0]
    gate, up = x.chunk(2, -1)
    return (F.gelu(gate, approximate="tanh") if tanh else exact_gelu(gate, fused=False)) * up
