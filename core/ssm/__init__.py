"""Mirrors megatron.core.ssm."""

from megatron_npu.core.ssm.gated_delta_net import common, gdn
from megatron_npu.patching import Patcher


def patch_gated_delta_net(patcher: Patcher) -> None:
    """Give the gated delta net its operators."""
    common.patch(patcher)
    gdn.patch(patcher)
