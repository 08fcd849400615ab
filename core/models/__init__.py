"""Mirrors megatron.core.models."""

from megatron_npu.core.models.common.embeddings import (
    alibi,
    language_model_embedding,
    rope_utils,
    yarn_rotary_pos_embedding,
)
from megatron_npu.core.models.gpt import gpt_model, logits
from megatron_npu.patching import Patcher


def patch_models(patcher: Patcher) -> None:
    alibi.patch(patcher)
    gpt_model.patch(patcher)
    language_model_embedding.patch(patcher)
    logits.patch(patcher)
    rope_utils.patch(patcher)
    yarn_rotary_pos_embedding.patch(patcher)
