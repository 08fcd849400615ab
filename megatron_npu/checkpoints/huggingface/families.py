"""The families of models that we convert: the names of their tensors and of their settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_npu.checkpoints.huggingface.links import Names
from megatron_npu.settings.architecture import Architecture


@dataclass(frozen=True)
class Family:
    class_name: str
    names: Names
    # What all its models have.
    fixed: Architecture
    # Megatron's argument: the field of config.json that gives it.
    fields: Mapping[str, str]
    # The field that names the activation, if one does, and the arguments for each name.
    activation: str = ""
    activations: Mapping[str, Architecture] = field(default_factory=dict)
    # Fields that we implement at this value only.
    only: Mapping[str, Any] = field(default_factory=dict)


_TANH = {"gelu_tanh": True}
_EXACT = {"gelu_tanh": False, "bias_gelu_fusion": False}
_GELUS = {"gelu_new": _TANH, "gelu_pytorch_tanh": _TANH, "gelu": _EXACT}
_LLAMA_FIELDS = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "kv_channels": "head_dim",
    "max_position_embeddings": "max_position_embeddings",
    "norm_epsilon": "rms_norm_eps",
    "attention_dropout": "attention_dropout",
}
_ATTENTION_BIAS = {"add_qkv_bias": "attention_bias", "add_dense_bias": "attention_bias"}
_ROTARY = {
    "position_embedding_type": "rope",
    "normalization": "RMSNorm",
    "group_query_attention": True,
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
}
_LLAMA = Family(
    "LlamaForCausalLM",
    Names(),
    _ROTARY,
    _LLAMA_FIELDS | _ATTENTION_BIAS,
    "hidden_act",
    {"silu": {"swiglu": True}},
    only={"mlp_bias": False},
)
_QWEN3 = replace(
    _LLAMA,
    class_name="Qwen3ForCausalLM",
    fixed=_ROTARY | {"qk_layernorm": True},
    only={"use_sliding_window": False},
)
_TOP_K = {"moe_router_topk": "num_experts_per_tok"}

FAMILIES = {
    "llama": _LLAMA,
    "qwen2": replace(
        _QWEN3,
        class_name="Qwen2ForCausalLM",
        fixed=_ROTARY | {"add_qkv_bias": True},
        fields=_LLAMA_FIELDS,
    ),
    "qwen3": _QWEN3,
    "qwen3_moe": replace(
        _QWEN3,
        class_name="Qwen3MoeForCausalLM",
        names=Names(
            router="mlp.gate",
            fc1=("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
            fc2="mlp.experts.{}.down_proj",
        ),
        fields={
            **_QWEN3.fields,
            **_TOP_K,
            "num_experts": "num_experts",
            "moe_ffn_hidden_size": "moe_intermediate_size",
            "moe_router_pre_softmax": "not norm_topk_prob",
        },
        only={"use_sliding_window": False, "decoder_sparse_step": 1, "mlp_only_layers": []},
    ),
    "mixtral": replace(
        _LLAMA,
        class_name="MixtralForCausalLM",
        names=Names(
            router="block_sparse_moe.gate",
            fc1=("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
            fc2="block_sparse_moe.experts.{}.w2",
        ),
        fields={
            **_LLAMA_FIELDS,
            **_TOP_K,
            "num_experts": "num_local_experts",
            "moe_ffn_hidden_size": "intermediate_size",
            "sliding_window": "sliding_window",
        },
        only={"router_jitter_noise": 0},
    ),
    "gemma": replace(
        _LLAMA,
        class_name="GemmaForCausalLM",
        fixed=_ROTARY | {"geglu": True, "input_embeds_norm": True, "apply_layernorm_1p": True},
        activations={"gelu_pytorch_tanh": _TANH} | _GELUS,
        only={"use_bidirectional_attention": False},
    ),
    "bloom": Family(
        "BloomForCausalLM",
        Names(
            embedding="transformer.word_embeddings",
            embedding_norm="transformer.word_embeddings_layernorm",
            final_norm="transformer.ln_f",
            layer="transformer.h.{}.",
            qkv=("self_attention.query_key_value",),
            qkv_by_head=True,
            projection="self_attention.dense",
            fc1=("mlp.dense_h_to_4h",),
            fc2="mlp.dense_4h_to_h",
        ),
        {"position_embedding_type": "alibi", "embed_layernorm": True, **_TANH},
        {
            "num_layers": "n_layer",
            "hidden_size": "hidden_size",
            "num_attention_heads": "n_head",
            "norm_epsilon": "layer_norm_epsilon",
            "attention_dropout": "attention_dropout",
            "hidden_dropout": "hidden_dropout",
        },
        only={"apply_residual_connection_post_layernorm": False},
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        Names(
            embedding="transformer.wte",
            positions="transformer.wpe",
            final_norm="transformer.ln_f",
            layer="transformer.h.{}.",
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            projection="attn.c_proj",
            mlp_norm="ln_2",
            fc1=("mlp.c_fc",),
            fc2="mlp.c_proj",
            transposed=True,
        ),
        {"position_embedding_type": "learned_absolute"},
        {
            "num_layers": "n_layer",
            "hidden_size": "n_embd",
            "ffn_hidden_size": "n_inner",
            "num_attention_heads": "n_head",
            "max_position_embeddings": "n_positions",
            "norm_epsilon": "layer_norm_epsilon",
            "attention_dropout": "attn_pdrop",
            "hidden_dropout": "resid_pdrop",
        },
        "activation_function",
        _GELUS,
        only={
            "add_cross_attention": False,
            "scale_attn_by_inverse_layer_idx": False,
            "scale_attn_weights": True,
        },
    ),
}
