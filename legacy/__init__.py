"""Mirrors megatron.legacy, which Megatron-LM's source has up to 0.17 and no wheel has.

The replacements are built on the mirror of megatron.core, so they import without it.
"""

from megatron_npu.legacy.model import (
    fused_layer_norm,
    fused_softmax,
    gpt_model,
    language_model,
    rms_norm,
    transformer,
    utils,
)
from megatron_npu.patching import Patcher


def patch_legacy(patcher: Patcher) -> None:
    """Give the legacy GPT the operators and the features of core's."""
    fused_layer_norm.patch(patcher)
    utils.patch(patcher)
    rms_norm.patch(patcher)
    fused_softmax.patch(patcher)
    transformer.patch(patcher)
    language_model.patch(patcher)
    gpt_model.patch(patcher)
