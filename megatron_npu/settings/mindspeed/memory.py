"""MindSpeed's ways to keep fewer activations, as features that need no more memory."""

from argparse import Namespace
from collections.abc import Sequence

from megatron_npu import compat
from megatron_npu.log import notice
from megatron_npu.settings import options
from megatron_npu.settings.mindspeed.spellings import Given, Refusal, assign

_ATTENTION = ("qkv_linear", "core_attn", "attn_proj")


def swapped_attention(args: Namespace, given: Given) -> None:
    """Beside it, a --recompute-num-layers without a granularity counts the MLPs to recompute."""
    if (args.recompute_granularity, args.recompute_method) == ("full", "uniform"):
        notice("--swap-attention has nothing to offload, since every layer is recomputed.")
        return
    _offload(args, _ATTENTION)
    if args.recompute_granularity != "full":
        is_uniform = args.recompute_method == "uniform"
        count = args.num_layers if is_uniform else args.recompute_num_layers
        args.recompute_mlp_num_layers = count or args.recompute_mlp_num_layers
        args.recompute_method = args.recompute_num_layers = None


def swapped_attention_output(args: Namespace, given: Given) -> None:
    if (args.recompute_granularity, args.recompute_method) != ("full", "uniform"):
        _offload(args, _ATTENTION[1:])


def _offload(args: Namespace, modules: Sequence[str]) -> None:
    if not compat.OFFLOADS_ACTIVATIONS:
        raise Refusal("It needs Megatron 0.16. Upgrade, or recompute the layers in its place.")
    args.fine_grained_activation_offloading = True
    args.offload_modules = list(dict.fromkeys([*(args.offload_modules or ()), *modules]))


def zero_memory(args: Namespace, given: Given) -> None:
    """Either level drops a part of an MoE layer's activations, and recomputing it drops all."""
    if (level := given["moe_zero_memory"]) not in ("disable", "level0", "level1"):
        raise Refusal(f"Its level is disable, level0 or level1, and not {level}.")
    if level == "disable" or not args.num_experts:
        return
    if args.recompute_granularity == "full":  # which Megatron does not combine with selective
        args.recompute_mlp_num_layers = args.num_layers
    else:
        _recompute(args, "moe")


def recomputed_up_projections(args: Namespace, given: Given) -> None:
    if args.recompute_granularity != "full":
        _recompute(args, "mla_up_proj")
    elif args.recompute_method != "uniform":
        raise Refusal("Megatron has it only without full recomputation. Recompute more layers.")


def _recompute(args: Namespace, module: str) -> None:
    is_selective = args.recompute_granularity == "selective" or args.recompute_activations
    others = (args.recompute_modules or ["core_attn"]) if is_selective else []
    args.recompute_granularity = "selective"
    args.recompute_modules = list(dict.fromkeys([*others, module]))


def moments_in_bf16(args: Namespace, given: Given) -> None:
    if not args.use_distributed_optimizer:
        raise Refusal("It needs --use-distributed-optimizer.")
    args.use_precision_aware_optimizer = True
    assign(args, "exp_avg_dtype", "bf16")
    assign(args, "exp_avg_sq_dtype", "bf16")


def accumulated_in_place(args: Namespace, given: Given) -> None:
    """MindSpeed has a switch for the experts alone, and we have one for all layers."""
    if args.num_experts and not args.gradient_accumulation_fusion:
        notice(
            "--gemm-gradient-accumulation-fusion wins over --no-gradient-accumulation-fusion, for "
            "all layers. The fusion needs no compiled extension here."
        )
        args.gradient_accumulation_fusion = True


def chunked_loss(args: Namespace, given: Given) -> None:
    """The fused loss works in chunks anyway, but beside multi-token prediction only if asked."""
    if (mode := given.get("loss_compute_mode", "chunk")) not in ("default", "chunk"):
        raise Refusal(f"The mode is default or chunk, and not {mode}.")
    args.mtp_mem_efficient_logits |= bool(args.mtp_num_layers)
    if reason := options.switched_off_by(args, "cross_entropy"):
        notice(f"The loss is not computed in chunks, since {reason} turns the fused loss off.")
