"""GPT-2."""

from typing import ClassVar

from megatron_npu.checkpoints.huggingface import modules
from megatron_npu.checkpoints.huggingface.family import EXACT_GELU, TANH_GELU, Family
from megatron_npu.checkpoints.huggingface.links import Link
from megatron_npu.settings.architecture import Architecture


class Gpt2(Family):
    """The model that Megatron builds by default. Transformers stores its weights transposed."""

    model_type = "gpt2"
    class_name = "GPT2LMHeadModel"
    fixed_arguments: ClassVar = {"position_embedding_type": "learned_absolute"}
    fields: ClassVar = {
        "num_layers": "n_layer",
        "hidden_size": "n_embd",
        "ffn_hidden_size": "n_inner",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
        "norm_epsilon": "layer_norm_epsilon",
        "attention_dropout": "attn_pdrop",
        "hidden_dropout": "resid_pdrop",
    }
    activation_field = "activation_function"
    activations: ClassVar = {
        "gelu_new": TANH_GELU,
        "gelu_pytorch_tanh": TANH_GELU,
        "gelu": EXACT_GELU,
    }
    known_fields = ("reorder_and_upcast_attn",)
    required_values: ClassVar = {
        "add_cross_attention": False,
        "scale_attn_by_inverse_layer_idx": False,
        "scale_attn_weights": True,
    }
    layer_prefix = "transformer.h.{}."

    def outer_links(self, model: Architecture) -> list[Link]:
        positions = Link(
            "embedding.position_embeddings.weight",
            ("transformer.wpe.weight",),
            rows=(model["max_position_embeddings"],),
            columns=(model["hidden_size"],),
        )
        return [
            *modules.word_embeddings(model, "transformer.wte"),
            positions,
            *modules.final_norm(model, "transformer.ln_f"),
        ]

    def layer_links(self, model: Architecture, layer: int) -> list[Link]:
        attention = modules.attention(
            model,
            input_norm="ln_1",
            qkv=("attn.c_attn",),
            projection="attn.c_proj",
            transposed=True,
        )
        mlp = modules.dense_mlp(
            model, input_norm="ln_2", fc1=("mlp.c_fc",), fc2="mlp.c_proj", transposed=True
        )
        return attention + mlp


FAMILY = Gpt2(order=8)
