"""The arguments that define a model, by their names on Megatron's command line.

Megatron's own are listed here. One of ours says so itself, with `defines_model`.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from megatron_npu import compat
from megatron_npu.errors import UnsupportedError
from megatron_npu.settings import variants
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
# These count only under their `experimental_attention_variant`, each with its default.
VARIANTS: dict[str, Architecture] = {
    variants.SPARSE: {
        **dict.fromkeys(("dsa_indexer_n_heads", "dsa_indexer_head_dim", "dsa_indexer_topk")),
        "dsa_indexer_k_norm_epsilon": None,
        "dsa_indexer_rope_interleaved": False,
        "dsa_indexer_scoring_relu": True,
        "dsa_indexer_skip_topk_offset": 0,
        "dsa_indexer_topk_freq": 1,
    },
    variants.LINEAR: {
        "linear_attention_freq": None,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
}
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
    *VARIANTS[variants.SPARSE],
    *VARIANTS[variants.LINEAR],
    "mhc_num_residual_streams",
    "mhc_sinkhorn_iterations",
    "moe_router_load_balancing_type",
)
# Fields of MLA's config that few releases, or none, have a flag for.
YARN = ("original_max_position_embeddings", "beta_fast", "beta_slow")
# What the config, or we, read from the arguments also in the releases that have no flag for it.
WITHOUT_A_FLAG = (*YARN, "softmax_scale", *(name for name in DETAILS if name.startswith("yarn_")))
NAMES = (*COMMON, *ROPE, *EXPERTS, *DETAILS, *YARN)
# From 0.16 these flags store under the name of the config's field.
FIELD_NAMES = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
}


# What scales YaRN's sines and cosines, and what shapes its frequencies, when no flag says.
_YARN_MAGNITUDE = {"rotary_scaling_factor": 1.0, "mscale": 1.0, "mscale_all_dim": 0.0}
_YARN_SHAPE = dict(zip(YARN, (4096, 32.0, 1.0), strict=True))
PLAIN_YARN: Architecture = {
    **_YARN_MAGNITUDE,
    **{f"yarn_{name}": value for name, value in _YARN_SHAPE.items()},
    "yarn_correction_range_round_to_int": True,
}
_MLA_SIZES = ("kv_lora_rank", "q_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim")


def require_release(model: Architecture) -> None:
    """Refuse a model, as `computed_by` gives it, that the installed Megatron cannot build."""
    needs = {name: trait for name, trait in compat.COMPUTES.items() if model.get(name)}
    if model.get("rope_type") == "yarn" and model["mscale"] != model["mscale_all_dim"]:
        needs["mscale"] = compat.TELLS_THE_MSCALES_APART
    lacking = {name: str(trait.since) for name, trait in needs.items() if not trait}
    if lacking:
        name = max(lacking, key=lacking.__getitem__)
        what = "YaRN" if name.startswith("yarn_") else f"{name}={model[name]}"
        raise UnsupportedError(
            f"This model has {what}, which needs Megatron {lacking[name]}. Upgrade from "
            f"{compat.release()}."
        )


def saved_in(args: Mapping[str, Any]) -> Architecture:
    """Those of a checkpoint's arguments that define its model, and are set."""
    values = {name: args.get(FIELD_NAMES.get(name, name), args.get(name)) for name in NAMES}
    return {name: value for name, value in values.items() if value is not None}


def computed_by(given: Architecture) -> Architecture:
    """In one spelling, and without what has no effect, so that two models can be compared."""
    has_rope = given.get("position_embedding_type") in ("rope", "yarn")
    defaults = COMMON | (ROPE if has_rope else {}) | (EXPERTS if given.get("num_experts") else {})
    if given.get("multi_latent_attention"):
        defaults |= _of_mla(given)
    elif given.get("position_embedding_type") == "yarn":
        defaults |= PLAIN_YARN
    variant = variants.of(SimpleNamespace(**given))
    defaults |= VARIANTS.get(variant or "", {})
    model: Architecture = {name: given.get(name, default) for name, default in defaults.items()}
    _spell_out_the_variant(model, variant)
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
    model["skip_bias_add"] |= not (model["post_norm"] and model["add_dense_bias"])
    if model["window_size"] and model["window_size"][1] == 0:
        model["sliding_window"], model["window_size"] = model["window_size"][0], None
    _list_the_windows(model)
    if model["multi_latent_attention"]:  # whose heads have sizes of their own
        model["kv_channels"] = model["v_head_dim"]
    del model["mla_plain_query"]  # older releases need none, and the weights show that norm
    model["mtp_num_layers"] = model["mtp_num_layers"] or None
    if model["num_experts"]:
        model["moe_router_topk_scaling_factor"] = model["moe_router_topk_scaling_factor"] or 1.0
        model["moe_router_pre_softmax"] &= model["moe_router_score_function"] == "softmax"
        model["moe_ffn_hidden_size"] = model["moe_ffn_hidden_size"] or model["ffn_hidden_size"]
        for routing in ("sinkhorn", "quantile_balancing"):
            model[routing] = routing in given.get("moe_router_load_balancing_type", ())
    if has_rope and not model["use_rope_scaling"]:
        model["rope_scaling_factor"] = None
    return model


def _of_mla(given: Architecture) -> Architecture:
    """The settings that count under MLA, with their defaults."""
    settings: Architecture = dict.fromkeys(_MLA_SIZES) | {"rope_type": "yarn"}
    if given.get("rope_type", "yarn") == "yarn":
        return settings | _YARN_MAGNITUDE | _YARN_SHAPE
    # These two scale the softmax even without YaRN.
    scales = given.get("rotary_scaling_factor", 1) > 1 and given.get("mscale_all_dim")
    return settings | (_YARN_MAGNITUDE if scales else {})


def _spell_out_the_variant(model: Architecture, variant: str | None) -> None:
    model[variants.FIELD] = variant
    if isinstance(period := model.get("linear_attention_freq"), int):
        layers = range(1, model["num_layers"] + 1)
        model["linear_attention_freq"] = [int(layer % period != 0) for layer in layers]
    if variant == variants.SPARSE and model["dsa_indexer_k_norm_epsilon"] is None:
        model["dsa_indexer_k_norm_epsilon"] = model["norm_epsilon"]


def _list_the_windows(model: Architecture) -> None:
    """Say of each layer whether it has the window, unless all or none have."""
    pattern, layers = model["window_attn_skip_freq"], range(1, model["num_layers"] + 1)
    if isinstance(pattern, int):
        pattern = [int(layer % pattern != 0) for layer in layers]
    if pattern is not None and not any(pattern):
        model["sliding_window"] = model["window_size"] = None
    has_window = model["sliding_window"] is not None or model["window_size"] is not None
    model["window_attn_skip_freq"] = pattern if has_window and not all(pattern or ()) else None
    if not has_window:
        model["sliding_window_rotary_base"] = None


def is_moe_layer(args: Mapping[str, Any], layer: int) -> bool:
    """Whether a layer has experts. `moe_layer_freq` is a period, or has a 1 for each MoE layer."""
    if not args.get("num_experts"):
        return False
    frequency = args.get("moe_layer_freq", 1)
    if isinstance(frequency, int):
        return layer % frequency == 0
    return bool(frequency[layer])


def moe_layers(args: Mapping[str, Any]) -> list[int]:
    """Return a 1 for each MoE layer, and a 0 for each dense one."""
    return [int(is_moe_layer(args, layer)) for layer in range(args["num_layers"])]


def has_gates(args: Mapping[str, Any]) -> bool:
    return any(args.get(name) for name in ("swiglu", "geglu", "quick_geglu"))
