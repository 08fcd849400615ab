"""Mirrors megatron.core.dist_checkpointing."""

from megatron_npu.core.dist_checkpointing import serialization
from megatron_npu.patching import Patcher


def patch_dist_checkpointing(patcher: Patcher) -> None:
    serialization.patch(patcher)
