"""Mirrors megatron.core.transformer.moe."""

from megatron_npu.core.transformer.moe import (
    experts,
    grouped_gemm_util,
    legacy_a2a_token_dispatcher,
    moe_layer,
    moe_utils,
    router,
    token_dispatcher,
)
from megatron_npu.patching import Patcher


def patch_moe(patcher: Patcher) -> None:
    """Run Megatron's MoE layer on our dispatchers and our grouped GEMMs."""
    moe_utils.patch(patcher)
    router.patch(patcher)
    token_dispatcher.patch(patcher)
    legacy_a2a_token_dispatcher.patch(patcher)
    grouped_gemm_util.patch(patcher)
    experts.patch(patcher)
    moe_layer.patch(patcher)
