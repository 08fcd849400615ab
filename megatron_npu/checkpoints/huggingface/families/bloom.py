"""BLOOM."""

from typing import ClassVar

from megatron_npu.checkpoints.huggingface import modules
from megatron_npu.checkpoints.huggingface.family import TANH_GELU, Family
from megatron_npu.checkpoints.huggingface.links import Link
from megatron_npu.settings.architecture import Architecture


class Bloom(Family):
    """A GPT with ALiBi in the place of position embeddings, and a norm after the embedding."""

    model_type = "bloom"
    class_name = "BloomForCausalLM"
    fixed_arguments: ClassVar = {
        "position_embedding_type": "alibi",
        "max_position_embeddings": 2**20,  # ALiBi has no limit, and Megatron demands one
        "embed_layernorm": True,
        **TANH_GELU,
    }
    fields: ClassVar = {
        "num_layers": "n_layer",
        "hidden_size": "hidden_size",
        "num_attention_heads": "n_head",
        "norm_epsilon": "layer_norm_epsilon",
        "attention_dropout": "attention_dropout",
        "hidden_dropout": "hidden_dropout",
    }
    required_values: ClassVar = {"apply_residual_connection_post_layernorm": False}
    # Most are left over from the Megatron that trained BLOOM, and Transformers ignores them.
    known_fields = (
        "attention_softmax_in_fp32",
        "bias_dropout_fusion",
        "masked_softmax_fusion",
        "n_embed",
        "offset_alibi",
        "skip_bias_add",
        "skip_bias_add_qkv",
        "slow_but_exact",
    )
    layer_prefix = "transformer.h.{}."

    def outer_links(self, model: Architecture) -> list[Link]:
        embedding_norm = "transformer.word_embeddings_layernorm"
        return [
            *modules.word_embeddings(model, "transformer.word_embeddings"),
            *modules.norm(model, "embedding.word_embeddings.norm.", embedding_norm),
            *modules.final_norm(model, "transformer.ln_f"),
        ]

    def layer_links(self, model: Architecture, layer: int) -> list[Link]:
        attention = modules.attention(
            model,
            input_norm="input_layernorm",
            qkv=("self_attention.query_key_value",),
            projection="self_attention.dense",
            qkv_by_head=True,
        )
        mlp = modules.dense_mlp(
            model,
            input_norm="post_attention_layernorm",
            fc1=("mlp.dense_h_to_4h",),
            fc2="mlp.dense_4h_to_h",
        )
        return attention + mlp


FAMILY = Bloom(order=7)
