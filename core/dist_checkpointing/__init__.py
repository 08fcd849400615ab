"""Mirrors megatron.core.dist_checkpointing."""

from megatron_npu.core.dist_checkpointing import exchange_utils, mapping, serialization, validation
from megatron_npu.core.dist_checkpointing.strategies import async_utils, filesystem_async
from megatron_npu.patching import Patcher


def patch_dist_checkpointing(patcher: Patcher) -> None:
    """Make distributed checkpoints save on any backend, and load into other layers."""
    mapping.patch(patcher)
    validation.patch(patcher)
    exchange_utils.patch(patcher)
    serialization.patch(patcher)
    filesystem_async.patch(patcher)
    async_utils.patch(patcher)
