"""softmax(scale * x) over the keys, with hidden positions set to -10000 as in Megatron."""

import torch
from torch import Tensor

from megatron_npu.ops.dispatch import accumulation_type, takes_npu_kernel

HIDDEN_SCORE = -10000.0


def fits_kernel(queries: int, keys: int) -> bool:
    """Return whether the NPU's kernel takes scores of these lengths."""
    return all(32 <= size <= 4096 and size % 32 == 0 for size in (queries, keys))


def scaled_masked_softmax(x: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Return the softmax of x [b, heads, queries, keys]. The boolean mask broadcasts to x."""
    if takes_npu_kernel("npu_scaled_masked_softmax", x, lambda: _npu_limits(x)):
        # The kernel insists on a mask, and cannot make a causal one itself.
        if mask is None:
            mask = x.new_zeros(x.shape[2:], dtype=torch.bool)
        mask = mask.expand(torch.broadcast_shapes(mask.shape, (1, 1, *x.shape[2:])))
        return torch.ops.npu.npu_scaled_masked_softmax(x, mask.contiguous(), scale, False)
    scores = x.to(accumulation_type(x)) * scale
    if mask is not None:
        scores.masked_fill_(mask, HIDDEN_SCORE)
    return scores.softmax(-1).to(x.dtype)


def _npu_limits(x: Tensor) -> dict[str, bool]:
    return {
        "4 dimensions": x.dim() == 4,
        "lengths that are multiples of 32, up to 4096": fits_kernel(*x.shape[-2:]),
    }
