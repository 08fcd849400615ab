"""Mirrors megatron.core.activation_policy.offload."""

from megatron_npu.core.activation_policy.offload import fine_grained_activation_offload
from megatron_npu.patching import Patcher


def patch_activation_offloading(patcher: Patcher) -> None:
    """Make fine-grained activation offloading work on any backend and with our operators."""
    fine_grained_activation_offload.patch(patcher)
