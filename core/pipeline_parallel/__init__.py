"""Mirrors megatron.core.pipeline_parallel."""

from megatron_npu.core.pipeline_parallel import p2p_communication, schedules
from megatron_npu.patching import Patcher


def patch_pipeline_parallel(patcher: Patcher) -> None:
    """Patch the schedules' forward step, and the messages between the stages."""
    schedules.patch(patcher)
    p2p_communication.patch(patcher)
