"""Gradient accumulation fusion: add a weight's gradient straight to its place in DDP's buffer."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_npu.backends import npu
from megatron_npu.ops.trial import Draw, Trial

# Set on the parameters whose DDP knows that autograd may bring them no gradient.
MARK = "accumulates_in_main_grad"
# Set on a `main_grad` to which no GEMM may add by itself, because the user has switched that off.
UNFUSED = "is_added_to_after_the_gemm"
_STREAM = "main_grad_stream"


def main_grad_of(weight: Tensor) -> Tensor | None:
    """Return the buffer to which backward may add this weight's gradient, or None if it may not.

    Call this in forward, because a saved tensor may come back without its attributes.
    """
    is_free = weight.requires_grad and not weight._backward_hooks  # a hook must see the gradient
    if not (is_free and MARK in vars(weight)):
        return None
    vars(weight)[_STREAM] = torch.cuda.current_stream()  # backward runs on its forward's stream
    return vars(weight)["main_grad"]


def wait_for_writes(weight: Tensor) -> None:
    """Order the current stream after the backward passes that have added to `main_grad`.

    DDP's hook runs on the stream on which DDP was built. Autograd makes that stream wait only for
    a gradient that it was handed, and these backward passes hand it none.
    """
    writer = vars(weight).get(_STREAM)
    if writer is not None and writer != (current := torch.cuda.current_stream()):
        current.wait_stream(writer)


def add_product_(main_grad: Tensor, left: Tensor, right: Tensor, rows: slice | None = None) -> None:
    """Add the GEMM `left @ right` to `main_grad` in place, or to some of its rows."""
    is_fused = main_grad.dtype == left.dtype or _gemm_adds_in_fp32(main_grad)
    total = main_grad if rows is None else main_grad[rows]
    if is_fused:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)


def takes_16_bit_gemms(main_grad: Tensor) -> bool:
    """Whether an NPU's GEMM of 16-bit operands may add to this buffer, with no rounding between."""
    is_fp32 = main_grad.dtype == torch.float32
    return is_fp32 and main_grad.device.type == "npu" and UNFUSED not in vars(main_grad)


def _gemm_adds_in_fp32(main_grad: Tensor) -> bool:
    return takes_16_bit_gemms(main_grad) and _MIXED_GEMM.passes(main_grad.device)


def _check_mixed_gemm(draw: Draw) -> Iterator[tuple[Tensor, Tensor]]:
    """CANN has one path for large shapes, and another for the rest. Neither may round the total."""
    if not npu.has_cann("8.5"):  # what such a call costs before that is not known
        raise NotImplementedError("CANN is older than 8.5")
    for inner, size in ((288, 512), (24, 40)):
        left, right = draw(inner, size).t(), draw(inner, size)
        start = torch.full((size, size), 4097.0, device=left.device)
        yield start.clone().addmm_(left, right) - start, left @ right


_MIXED_GEMM = Trial(
    "addmm_", "adding weight gradients in the GEMM", "a GEMM and then an add", _check_mixed_gemm
)
