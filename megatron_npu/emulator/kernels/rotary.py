"""Rotary embedding: x * r1 + rot(x) * r2, with rot written as a matrix."""

import torch
from torch import Tensor

from megatron_npu.emulator.kernels.registration import kernel, require, require_float, require_like


def _rotation(x: Tensor, r1: Tensor, r2: Tensor, mode: str) -> Tensor:
    """Check the operands against the kernel's limits, and return the matrix of rot."""
    require_float("input", x)
    require(mode in ("half", "interleave"), "rotary_mode", "be 'half' or 'interleave'")
    require(x.dim() in (3, 4), "input", "have 3 or 4 dimensions")
    require(x.numel(), "input", "not be empty")
    width = x.shape[-1]
    require(width % 2 == 0 and width < 896, "input", "have an even head size below 896")
    require(r1.dtype == x.dtype, "r1", "have the input's dtype, which older releases demand")
    require_like("r2", r2, r1)
    require(r1.dim() == x.dim() and r1.shape[-1] == width, "r1", "have the input's rank and width")
    require(
        _fits_a_layout(x, r1, mode, is_trained=r1.requires_grad or r2.requires_grad),
        "r1",
        f"broadcast as mode '{mode}' allows, with B and N below 1000; their product too if "
        "interleaved, and up to 1024 if r1 or r2 needs a gradient",
    )

    pairs = torch.arange(width // 2)
    first, second = (pairs, pairs + width // 2) if mode == "half" else (2 * pairs, 2 * pairs + 1)
    matrix = torch.zeros(width, width)
    matrix[second, first], matrix[first, second] = -1.0, 1.0
    return matrix


def _fits_a_layout(x: Tensor, r1: Tensor, mode: str, is_trained: bool) -> bool:
    for layout in ("SBN", "BSN", "BNS") if x.dim() == 4 else ("SN",):
        size = {"B": 1, **dict(zip(layout, x.shape, strict=False))}
        full_axes = ("S", "SB", "SBN") if mode == "half" else ("S",)
        shapes = [tuple(size[axis] if axis in full else 1 for axis in layout) for full in full_axes]
        product = size["B"] * size["N"]
        extent = max(size["B"], size["N"]) if mode == "half" else product
        if r1.shape[:-1] in shapes and extent < 1000 and not (is_trained and product > 1024):
            return True
    return False


@kernel
def npu_rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    rotation, x = _rotation(input, r1, r2, rotary_mode), input.float()
    return (x * r1 + x @ rotation * r2).to(input.dtype)


@kernel
def npu_rotary_mul_backward(
    grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half"
) -> tuple[Tensor, ...]:
    """Return the gradients of the input, of `r1` and of `r2`."""
    require_like("grad", grad, input)
    rotation, x, dy = _rotation(input, r1, r2, rotary_mode), input.float(), grad.float()
    dx = dy * r1 + (dy * r2) @ rotation.T
    dr1, dr2 = (dy * x).sum_to_size(r1.shape), (dy * (x @ rotation)).sum_to_size(r2.shape)
    return tuple(result.to(input.dtype) for result in (dx, dr1, dr2))
