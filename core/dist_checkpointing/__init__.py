"""Mirrors megatron.core.dist_checkpointing."""

from megatron_npu.core.dist_checkpointing import mapping, serialization
from megatron_npu.core.dist_checkpointing.strategies import async_utils, filesystem_async
from megatron_npu.patching import Patcher


def patch_dist_checkpointing(patcher: Patcher) -> None:
    mapping.patch(patcher)
    serialization.patch(patcher)
    filesystem_async.patch(patcher)
    async_utils.patch(patcher)
