"""Megatron's three CUDA softmax kernels, on our scaled masked softmax."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from megatron_npu import compat
from megatron_npu.ops.masks import shared_causal_mask
from megatron_npu.ops.softmax import fits_kernel, scaled_masked_softmax
from megatron_npu.patching import Patcher

if TYPE_CHECKING:
    from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax


class ScaledUpperTriangMaskedSoftmax:
    """The causal softmax."""

    @staticmethod
    def apply(inputs: Tensor, scale: float) -> Tensor:
        """Scale scores of the shape [batch * heads, s, s], hide the future and normalize."""
        return scaled_masked_softmax(inputs[None], _causal_mask(inputs), scale)[0]


class ScaledMaskedSoftmax:
    """The softmax under a mask."""

    apply = staticmethod(scaled_masked_softmax)


class ScaledSoftmax:
    """The softmax with no mask."""

    @staticmethod
    def apply(inputs: Tensor, scale: float) -> Tensor:
        return scaled_masked_softmax(inputs, None, scale)


def _causal_mask(scores: Tensor) -> Tensor:
    queries, keys = scores.shape[-2:]
    if queries != keys:
        raise ValueError(f"A causal softmax needs square scores, not {queries} by {keys}.")
    return shared_causal_mask(keys, scores.device)


def is_kernel_available(
    self: FusedScaleMaskSoftmax, mask: Tensor | None, b: int, np: int, sq: int, sk: int
) -> bool:
    """Whether the fusion is on, and these scores are within the limits of the NPU's kernel."""
    return bool(
        self.scaled_masked_softmax_fusion
        and self.input_in_float16
        and compat.newer_attribute(self, "window_size") is None
        and fits_kernel(sq, sk)
    )


def forward_fused_softmax(
    self: FusedScaleMaskSoftmax, input: Tensor, mask: Tensor | None
) -> Tensor:
    """Apply the fused softmax under the given mask, or a causal one if a causal layer has none."""
    # Upstream ignores a causal layer's mask here, and with it --reset-attention-mask.
    if mask is None and self.attn_mask_type.name == "causal":
        mask = _causal_mask(input)
    return scaled_masked_softmax(input, mask, 1.0 if self.scale is None else self.scale)


def patch(patcher: Patcher, module: str = "megatron.core.fusions.fused_softmax") -> None:
    for function in (ScaledUpperTriangMaskedSoftmax, ScaledMaskedSoftmax, ScaledSoftmax):
        patcher.replace(
            f"{module}.{function.__name__}", function, why="Upstream calls a CUDA kernel"
        )
    patcher.replace(
        f"{module}.FusedScaleMaskSoftmax.is_kernel_available",
        is_kernel_available,
        why="The limits of npu_scaled_masked_softmax",
    )
    patcher.replace(
        f"{module}.FusedScaleMaskSoftmax.forward_fused_softmax",
        forward_fused_softmax,
        why="Fused softmax that honours the mask it is given",
    )
