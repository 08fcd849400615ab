"""The arguments that define a model, by their names on Megatron's command line.

Megatron's own are listed here. One of ours says so itself, with `defines_model`.
"""

from collections.abc import Mapping
from typing import Any

from megatron_npu.settings.options import MODEL_OPTIONS

Architecture = dict[str, Any]

_UNSET = (
    "num_layers",
    "hidden_size",
    "ffn_hidden_size",
    "num_attention_heads",
    "kv_channels",
    "max_position_embeddings",
    "num_query_groups",
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
    "activation_func_tanh_clamp_scale_linear",
    "attn_logit_softcapping",
    "experimental_attention_variant",
    "heterogeneous_layers_config_encoded_json",
    "hybrid_layer_pattern",
    "hybrid_override_pattern",
    "mtp_num_layers",
    "no_rope_freq",
    "num_experts",
    "softmax_scale",
    "spec",
    "window_attn_skip_freq",
    "window_size",
)
_OFF = (
    "add_qkv_bias",
    "apply_layernorm_1p",
    "apply_residual_connection_post_layernorm",
    "attention_output_gate",
    "enable_mhc_connections",
    "group_query_attention",
    "multi_latent_attention",
    "qk_l2_norm",
    "qk_layernorm",
    "quick_geglu",
    "squared_relu",
    "swiglu",
    "untie_embeddings_and_output_weights",
    "use_mup",
)
# Each with the value that it has when no flag sets it.
COMMON: Architecture = {
    **dict.fromkeys(_UNSET),
    **dict.fromkeys(_OFF, False),
    "position_embedding_type": "learned_absolute",
    "normalization": "LayerNorm",
    "norm_epsilon": 1e-5,
    "add_bias_linear": True,
    "bias_gelu_fusion": True,  # which makes GELU the tanh form
    "glu_linear_offset": 0.0,
    "softmax_type": "vanilla",
    **{name: option.default for name, option in MODEL_OPTIONS.items()},
}
ROPE: Architecture = {
    "rotary_base": 10000,
    "rotary_percent": 1.0,
    "rotary_interleaved": False,
    "rotary_seq_len_interpolation_factor": None,
    "use_rope_scaling": False,
    "rope_scaling_factor": 8.0,
}
EXPERTS: Architecture = {
    "moe_layer_freq": 1,
    "moe_router_topk": 2,
    "moe_router_score_function": "softmax",
    "moe_num_hash_layers": 0,
    **dict.fromkeys(
        (
            "moe_apply_probs_on_input",
            "moe_router_enable_expert_bias",
            "moe_router_pre_softmax",
            "moe_shared_expert_gate",
            "moe_shortcut_connection",
        ),
        False,
    ),
    **dict.fromkeys(
        (
            "moe_ffn_hidden_size",
            "moe_latent_size",
            "moe_router_group_topk",
            "moe_router_num_groups",
            "moe_router_topk_scaling_factor",
            "moe_shared_expert_intermediate_size",
        )
    ),
}
# These count only under MLA, and their defaults vary by release.
MLA = (
    "attention_latent_norm_epsilon",
    "kv_lora_rank",
    "q_lora_rank",
    "qk_head_dim",
    "qk_pos_emb_head_dim",
    "v_head_dim",
    "rope_type",
    "rotary_scaling_factor",
    "mscale",
    "mscale_all_dim",
)
# So do these, under YaRN, muP and the like.
DETAILS = (
    *MLA,
    "mrope_section",
    "yarn_original_max_position_embeddings",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_correction_range_round_to_int",
    "mup_attn_scale_power",
    "mup_base_head_dim",
    "mup_base_hidden_size",
    "mup_embedding_mult",
    "mup_output_mult",
    "mup_width_mult",
    "linear_attention_freq",
    "linear_conv_kernel_dim",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "mhc_num_residual_streams",
    "mhc_sinkhorn_iterations",
    "moe_router_load_balancing_type",
)
# Fields of MLA's config that few releases, or none, have a flag for.
YARN = ("original_max_position_embeddings", "beta_fast", "beta_slow")
NAMES = (*COMMON, *ROPE, *EXPERTS, *DETAILS, *YARN)
# From 0.16 these flags store under the name of the config's field.
FIELD_NAMES = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
}


def saved_in(args: Mapping[str, Any]) -> Architecture:
    """Those of a checkpoint's arguments that define its model, and are set."""
    values = {name: args.get(FIELD_NAMES.get(name, name), args.get(name)) for name in NAMES}
    return {name: value for name, value in values.items() if value is not None}


def computed_by(given: Architecture) -> Architecture:
    """In one spelling, and without what has no effect, so that two models can be compared."""
    has_rope = given.get("position_embedding_type") == "rope"
    defaults = COMMON | (ROPE if has_rope else {}) | (EXPERTS if given.get("num_experts") else {})
    model: Architecture = {name: given.get(name, default) for name, default in defaults.items()}
    model["kv_channels"] = model["kv_channels"] or (
        model["hidden_size"] // model["num_attention_heads"]
    )
    if not model.pop("group_query_attention"):
        model["num_query_groups"] = model["num_attention_heads"]
    is_fused = model.pop("bias_gelu_fusion") and model["add_bias_linear"] and not model["geglu"]
    if model["num_experts"]:  # the fusion is for dense layers only
        model["bias_gelu_fusion"], is_fused = is_fused and not model["swiglu"], False
    model["gelu_tanh"] = (model["gelu_tanh"] or is_fused) and not model["swiglu"]
    model["apply_layernorm_1p"] |= model.pop("add_rmsnorm_offset")
    for bias in ("add_qkv_bias", "add_dense_bias"):
        model[bias] |= model["add_bias_linear"]
    model["skip_bias_add"] |= not model["post_norm"]
    if model["window_size"] and model["window_size"][1] == 0:
        model["sliding_window"], model["window_size"] = model["window_size"][0], None
    if model["num_experts"]:
        model["moe_ffn_hidden_size"] = model["moe_ffn_hidden_size"] or model["ffn_hidden_size"]
        for routing in ("sinkhorn", "quantile_balancing"):
            model[routing] = routing in given.get("moe_router_load_balancing_type", ())
    if has_rope and not model["use_rope_scaling"]:
        model["rope_scaling_factor"] = None
    return model
