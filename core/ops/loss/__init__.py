"""Mirrors megatron.core.ops.loss."""

from megatron_npu.core.ops.loss import cross_entropy, fused_cross_entropy
from megatron_npu.patching import Patcher


def patch_cross_entropy(patcher: Patcher) -> None:
    """Compute the vocab-parallel cross entropy with no host sync."""
    cross_entropy.patch(patcher)
    fused_cross_entropy.patch(patcher)
