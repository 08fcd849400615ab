"""Scaled masked softmax."""

import torch
from torch import Tensor

from megatron_npu.emulator.kernels.registration import kernel, require, require_float, require_like


def _check(name: str, x: Tensor, mask: Tensor, fixed_triu_mask: bool) -> None:
    require_float(name, x)
    require(x.dim() == 4, name, "have 4 dimensions")
    fits = all(size in range(32, 4097, 32) for size in x.shape[2:])
    require(fits, name, "end in two multiples of 32 from 32 to 4096")
    require(mask.dtype == torch.bool, "mask", "be bool")
    broadcasts = all(m in (1, n) for m, n in zip(mask.shape[:2], x.shape[:2], strict=False))
    require(broadcasts and mask.shape[2:] == x.shape[2:], "mask", "be [B or 1, N or 1, Sq, Skv]")
    require(not fixed_triu_mask, "fixed_triu_mask", "be False")


@kernel
def npu_scaled_masked_softmax(
    x: Tensor, mask: Tensor, scale: float = 1, fixed_triu_mask: bool = False
) -> Tensor:
    _check("x", x, mask, fixed_triu_mask)
    scores = torch.where(mask, -10000.0, x.float() * scale)
    return (scores - scores.logsumexp(-1, keepdim=True)).exp().to(x.dtype)


@kernel
def npu_scaled_masked_softmax_backward(
    y_grad: Tensor, y: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool
) -> Tensor:
    _check("y", y, mask, fixed_triu_mask)
    require_like("y_grad", y_grad, y)
    product = y_grad.float() * y
    return torch.where(mask, 0.0, (product - y * product.sum(-1, keepdim=True)) * scale).to(y.dtype)
