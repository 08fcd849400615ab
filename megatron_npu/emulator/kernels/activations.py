"""SwiGLU and GELU."""

import math

import torch
from torch import Tensor

from megatron_npu.emulator.kernels.registration import kernel, require, require_float, require_like


def _swiglu_halves(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    require_float("input", x)
    require(1 <= x.dim() <= 8, "input", "have 1 to 8 dimensions")
    require(x.numel(), "input", "not be empty")
    require(x.is_contiguous(), "input", "be contiguous")
    require(x.shape[dim] % 2 == 0, "input", "have an even size along dim")
    return x.float().tensor_split(2, dim)


@kernel
def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    a, b = _swiglu_halves(input, dim)
    return (a * a.sigmoid() * b).to(input.dtype)


@kernel
def npu_swiglu_backward(grad_output: Tensor, input: Tensor, dim: int = -1) -> Tensor:
    a, b = _swiglu_halves(input, dim)
    require_like("grad_output", grad_output, input.narrow(dim, 0, a.shape[dim]))
    require(grad_output.is_contiguous(), "grad_output", "be contiguous")
    dy, sigmoid = grad_output.float(), a.sigmoid()
    da = dy * b * (sigmoid + a * sigmoid * (1 - sigmoid))
    return torch.cat([da, dy * a * sigmoid], dim).to(input.dtype)


def _gelu_gate(input: Tensor, approximate: str) -> tuple[Tensor, Tensor]:
    """The factor by which GELU multiplies x, and that factor's derivative."""
    require_float("input", input)
    require(input.dim() <= 8, "input", "have at most 8 dimensions")
    require(approximate in ("none", "tanh"), "approximate", "be 'none' or 'tanh'")
    x = input.float()
    if approximate == "none":
        return torch.special.ndtr(x), torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    root, cubic = math.sqrt(2 / math.pi), 0.044715
    tanh = torch.tanh(root * (x + cubic * x**3))
    return (1 + tanh) / 2, (1 - tanh * tanh) / 2 * root * (1 + 3 * cubic * x * x)


@kernel
def npu_gelu(input: Tensor, approximate: str = "none") -> Tensor:
    gate, _ = _gelu_gate(input, approximate)
    return (input * gate).to(input.dtype)


@kernel
def npu_gelu_backward(grad_output: Tensor, input: Tensor, approximate: str = "none") -> Tensor:
    gate, slope = _gelu_gate(input, approximate)
    require_like("grad_output", grad_output, input)
    return (grad_output * (gate + input * slope)).to(input.dtype)
