"""SwiGLU, GELU and GeGLU."""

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


def _geglu_halves(x: Tensor, dim: int, approximate: int, left: bool) -> tuple[Tensor, ...]:
    """The activated half, the other half, and what `_gelu_gate` says of the first."""
    require(approximate in (0, 1), "approximate", "be 0 or 1")
    require(x.dim() and x.shape[dim] % 2 == 0, "input", "have an even size along dim")
    activated, other = x.tensor_split(2, dim)[:: 1 if left else -1]
    return activated, other, *_gelu_gate(activated, "tanh" if approximate else "none")


@kernel
def npu_geglu(
    input: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False
) -> tuple[Tensor, Tensor]:
    activated, other, gate, _ = _geglu_halves(input, dim, approximate, activate_left)
    return (activated * gate * other).to(input.dtype), (activated * gate).to(input.dtype)


@kernel
def npu_geglu_grad(
    grad_output: Tensor,
    input: Tensor,
    gelu: Tensor,
    dim: int = -1,
    approximate: int = 1,
    activate_left: bool = False,
) -> Tensor:
    activated, other, gate, slope = _geglu_halves(input, dim, approximate, activate_left)
    require_like("grad_output", grad_output, activated)
    require_like("gelu", gelu, activated)
    dy = grad_output.float()
    halves = [dy * other * (gate + activated * slope), dy * gelu]
    return torch.cat(halves[:: 1 if activate_left else -1], dim).to(input.dtype)
