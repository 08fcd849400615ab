"""The features that we lack whatever else is set, most of them Transformer Engine's."""

from typing import Any

from megatron_npu import backends
from megatron_npu.errors import Problems, UnsupportedError
from megatron_npu.log import notice

# Settings that must be off, grouped by what to tell the user.
MUST_BE_OFF = {
    "Atlas A2 and A3 have no fp8 or fp4; train in bf16": (
        "fp8",
        "fp8_param",
        "fp8_param_gather",
        "fp8_dot_product_attention",
        "fp8_multi_head_attention",
        "activation_func_fp8_input_store",
        "fp4",
        "fp4_param",
        "fp4_param_gather",
        "use_kitchen",
        "quant_recipe",
    ),
    "Mamba exists only as CUDA kernels; the nearest is experimental_attention_variant="
    "gated_delta_net": ("hybrid_layer_pattern", "hybrid_override_pattern", "is_hybrid_model"),
    "CUDA graphs are not supported": (
        "enable_cuda_graph",
        "external_cuda_graph",
        "optimizer_cuda_graph",
    ),
    "this needs Transformer Engine's layers": (
        "use_te_activation_func",
        "moe_paged_stash",
        "moe_single_grouped_weight",
        "moe_single_grouped_bias",
    ),
    "this needs DeepEP or another of NVIDIA's MoE libraries; use the alltoall dispatcher": (
        "moe_enable_deepep",
        "moe_megakernel_backend",
        "moe_virtual_expert_load_balance",
        "moe_expert_rank_capacity_factor",
    ),
    "this needs Transformer Engine; use fine_grained_activation_offloading, from Megatron 0.16": (
        "cpu_offloading",
    ),
    "its schedule needs Transformer Engine; use a fixed context_parallel_size": (
        "hybrid_context_parallel",
        "dynamic_context_parallel",
    ),
    "this needs FlashMLA; the ordinary cache gives the same results": ("cache_mla_latents",),
    "this needs Transformer Engine's kernels": (
        "batch_invariant_mode",
        "moe_ep_invariant_combine",
        "moe_training_matches_inference",
    ),
}

# Settings that are limited to certain values.
MUST_BE_AMONG: dict[str, tuple[Any, ...]] = {
    "attention_cp_layout": ("zigzag",),
    "cp_partition_mode": ("zigzag",),  # ms-swift's name for it
    "cuda_graph_impl": ("none",),
    "expert_gtp_weight_remat_size": (1,),
    "gtp_weight_remat_size": (1,),
    "moe_token_dispatcher_type": ("allgather", "alltoall", "alltoall_seq"),
    "transformer_impl": ("transformer_engine", "local"),
}

# Speed-ups of Transformer Engine's and of NCCL's, and the values that turn them off.
IDLE: dict[str, Any] = {
    "defer_embedding_wgrad_compute": False,
    "fused_residual_rmsnorm": False,
    "fused_single_qkv_rope": False,
    "gdn_gated_output_norm_fusion": False,
    "gdn_pre_gated_delta_rule_fusion": False,
    "moe_router_aux_loss_fusion": False,
    "moe_router_fusion": False,
    "moe_use_grouped_tensor": False,
    "muon_use_syrk": False,
    "nccl_ub": False,
    "symmetric_ar_type": None,
    "use_sharp": False,
    "use_transformer_engine_op_fuser": False,
}


def turn_off_idle(settings: object) -> None:
    """Turn off the speed-ups that we lack, and say so."""
    for name, off in IDLE.items():
        if getattr(settings, name, None):
            notice(f"{name} is turned off: we lack this speed-up, and the results are the same.")
            setattr(settings, name, off)
    if getattr(settings, "cross_entropy_fusion_impl", None) == "te":
        if getattr(settings, "cross_entropy_loss_fusion", False):
            notice(
                "cross_entropy_fusion_impl is native here, and not te. The results are the same."
            )
        vars(settings)["cross_entropy_fusion_impl"] = "native"


def check(settings: object) -> Problems:
    """Yield one error for all that a TransformerConfig, or the parsed arguments, ask in vain."""
    problems = [
        f"{name}={value}: {advice}"
        for advice, names in MUST_BE_OFF.items()
        for name in names
        if (value := getattr(settings, name, None))
    ]
    limited = dict(MUST_BE_AMONG)
    if backends.activate().name == "npu":  # torch_npu's cast to fp64 gives fp32
        limited["moe_router_dtype"] = ("fp32",)
        if not getattr(settings, "disable_straggler_on_startup", False):  # it asks NVIDIA's NVML
            limited["log_straggler"] = (False,)
    if backends.activate().name == "cpu":  # whose state is on the host already
        limited["optimizer_cpu_offload"] = (False,)
    if backends.activate().name != "cuda":  # it calls flash-attn
        limited["flash_decode"] = (False,)
    problems += [
        f"{name}={value}: use {' or '.join(map(str, allowed))}"
        for name, allowed in limited.items()
        if (value := getattr(settings, name, None)) not in (None, *allowed)
    ]
    if problems:
        listing = "".join(f"\n  {problem}" for problem in problems)
        yield UnsupportedError(f"Turn off these settings, which megatron_npu lacks:{listing}")
