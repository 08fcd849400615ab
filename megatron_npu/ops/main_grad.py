"""Gradient accumulation fusion: add a weight's gradient straight to its place in DDP's buffer."""

import torch
from torch import Tensor

# Set on the parameters whose DDP knows that autograd may bring them no gradient.
MARK = "accumulates_in_main_grad"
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


def add_product_(main_grad: Tensor, left: Tensor, right: Tensor) -> None:
    """Add the GEMM `left @ right` to `main_grad` in place."""
    if main_grad.dtype == left.dtype:
        main_grad.addmm_(left, right)
    else:
        # Atlas A2 and A3 have no GEMM of 16-bit operands that accumulates in fp32.
        main_grad.add_(left @ right)
