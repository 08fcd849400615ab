"""Mirrors megatron.core.pipeline_parallel."""

from megatron_npu.core.pipeline_parallel import combined_1f1b, p2p_communication, schedules, utils
from megatron_npu.patching import Patcher


def patch_pipeline_parallel(patcher: Patcher) -> None:
    """Patch the schedules' steps, and the messages between the stages."""
    schedules.patch(patcher)
    combined_1f1b.patch(patcher)
    utils.patch(patcher)
    p2p_communication.patch(patcher)
