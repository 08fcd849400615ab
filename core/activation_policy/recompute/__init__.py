"""Mirrors megatron.core.activation_policy.recompute."""

from megatron_npu.core.activation_policy.recompute import checkpointing
from megatron_npu.patching import Patcher


def patch_recomputation(patcher: Patcher) -> None:
    """Make selective recomputation work without Transformer Engine."""
    checkpointing.patch(patcher)
