"""Gradient accumulation fusion: add a weight's gradient straight to its place in DDP's buffer."""

from torch import Tensor

# Set on the parameters whose DDP knows that autograd may bring them no gradient.
MARK = "accumulates_in_main_grad"


def main_grad_of(weight: Tensor) -> Tensor | None:
    """Return the buffer to which backward may add this weight's gradient, or None if it may not.

    Call this in forward, because a saved tensor may come back without its attributes.
    """
    is_free = weight.requires_grad and not weight._backward_hooks  # a hook must see the gradient
    return vars(weight)["main_grad"] if is_free and MARK in vars(weight) else None


def add_product_(main_grad: Tensor, left: Tensor, right: Tensor) -> None:
    """Add the GEMM `left @ right` to `main_grad` in place."""
    if main_grad.dtype == left.dtype:
        main_grad.addmm_(left, right)
    else:
        # Atlas A2 and A3 have no GEMM of 16-bit operands that accumulates in fp32.
        main_grad.add_(left @ right)
