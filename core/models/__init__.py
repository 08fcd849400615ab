"""Mirrors megatron.core.models."""

from megatron_npu.core.models import backends
from megatron_npu.core.models.bert import bert_layer_specs, bert_model
from megatron_npu.core.models.common.embeddings import (
    language_model_embedding,
    rope_utils,
    yarn_rotary_pos_embedding,
)
from megatron_npu.core.models.common.language_module import language_module
from megatron_npu.core.models.gpt import (
    experimental_attention_variant_module_specs,
    fine_grained_callables,
    gpt_layer_specs,
    gpt_model,
    moe_module_specs,
)
from megatron_npu.core.models.gpt.heterogeneous import heterogeneous_layer_specs
from megatron_npu.core.models.multimodal import llava_model
from megatron_npu.core.models.T5 import t5_model, t5_spec
from megatron_npu.core.models.vision import clip_vit_model
from megatron_npu.patching import Patcher


def patch_layer_specs(patcher: Patcher) -> None:
    """Have the layer specs that ask for Transformer Engine build our layers."""
    backends.patch(patcher)
    gpt_layer_specs.patch(patcher)
    experimental_attention_variant_module_specs.patch(patcher)
    moe_module_specs.patch(patcher)
    heterogeneous_layer_specs.patch(patcher)
    bert_layer_specs.patch(patcher)
    t5_spec.patch(patcher)


def patch_models(patcher: Patcher) -> None:
    """Give the models and their embeddings our features and operators."""
    language_module.patch(patcher)
    gpt_model.patch(patcher)
    fine_grained_callables.patch(patcher)
    bert_layer_specs.patch_local_spec(patcher)
    bert_model.patch(patcher)
    t5_model.patch(patcher)
    clip_vit_model.patch(patcher)
    llava_model.patch(patcher)
    language_model_embedding.patch(patcher)
    rope_utils.patch(patcher)
    yarn_rotary_pos_embedding.patch(patcher)
