"""MindSpeed's ways to hide communication, as Megatron's.

They only affect speed. So where Megatron would refuse its own flag, a notice says why, and the run
goes on without it.
"""

from argparse import Namespace
from collections.abc import Mapping

from megatron_npu import compat
from megatron_npu.log import notice
from megatron_npu.settings import exclusions
from megatron_npu.settings.check import is_interleaved
from megatron_npu.settings.mindspeed.spellings import Given
from megatron_npu.settings.options import get
from megatron_npu.settings.resolve import is_sharded

# What a feature needs, and whether the run has it.
Needs = Mapping[str, object]


def _is_met(what: str, needs: Needs) -> bool:
    if missing := [need for need, is_there in needs.items() if not is_there]:
        notice(f"{what} is off, with the same results. It needs {' and '.join(missing)}.")
    return not missing


def tensor_parallel(args: Namespace, given: Given) -> None:
    is_split = args.sequence_parallel and args.tensor_model_parallel_size > 1
    needs = {
        "sequence parallelism": is_split,
        "no --deterministic-mode": not args.deterministic_mode,
    }
    if _is_met("The overlap of tensor-parallel GEMMs", needs):
        args.tp_comm_overlap = True


def between_micro_batches(args: Namespace, given: Given) -> None:
    """Turn on the combined 1F1B schedule, or else the overlaps within a layer."""
    needs = {"Megatron 0.14": compat.HAS_COMBINED_1F1B, **_of_an_all_to_all(args)}
    if _is_met("--moe-fb-overlap", {**needs, **_of_the_combined_schedule(args)}):
        args.overlap_moe_expert_parallel_comm = True
        args.delay_wgrad_compute = args.transformer_impl == "transformer_engine"
    elif all(_of_an_all_to_all(args).values()):
        within_a_layer(args, given)


def within_a_layer(args: Namespace, given: Given) -> None:
    """Hide the all-to-all behind the shared experts, and behind the experts' weight gradients."""
    if get(args, "overlap_moe_expert_parallel_comm"):  # which hides more
        return
    if not _is_met("--moe-alltoall-overlap-comm", _of_an_all_to_all(args)):
        return
    is_dropped = args.recompute_activation_function or "shared_experts" in _recomputed(args)
    for_shared_experts = {
        "a run without LoRA": not args.lora_target_modules,
        "no --moe-latent-size": not get(args, "moe_latent_size"),
        "shared experts that keep their activations": not is_dropped,
    }
    has_shared_experts = args.moe_shared_expert_intermediate_size
    if has_shared_experts and _is_met("The overlap with the shared experts", for_shared_experts):
        args.moe_shared_expert_overlap = True
    for_weight_gradients = {
        "Megatron 0.18": compat.OVERLAPS_EXPERTS_WEIGHT_GRADIENTS,
        "--moe-grouped-gemm": args.moe_grouped_gemm,
        "--transformer-impl transformer_engine": args.transformer_impl == "transformer_engine",
    }
    if _is_met("The overlap with the experts' weight gradients", for_weight_gradients):
        args.overlap_dispatch_backward_with_experts_wgrad = True


def _of_an_all_to_all(args: Namespace) -> Needs:
    return {
        "expert parallelism": args.num_experts and args.expert_model_parallel_size > 1,
        "the alltoall dispatcher": args.moe_token_dispatcher_type == "alltoall",
        "a core model without FSDP": not (get(args, "use_legacy_models") or is_sharded(args)),
    }


def _of_the_combined_schedule(args: Namespace) -> Needs:
    is_pipelined, predictions = args.pipeline_model_parallel_size > 1, args.mtp_num_layers or 0
    within = args.moe_shared_expert_overlap or get(
        args, "overlap_dispatch_backward_with_experts_wgrad"
    )
    is_recomputed = "moe" in _recomputed(args) or args.moe_layer_recompute
    needs: dict[str, object] = {
        "bf16 or fp16": args.bf16 or args.fp16,
        "virtual stages": not is_pipelined or is_interleaved(args),
        "MoE layers that are not recomputed alone": not (
            is_recomputed or args.recompute_mlp_num_layers
        ),
        "no overlap within the layer": not within,
        "Megatron 0.16 beside --overlap-grad-reduce and a weight that is used twice": not (
            exclusions.REDUCING_TIED_WEIGHTS.found_in(args)
            or exclusions.REDUCING_UNDER_MTP.found_in(args)
        ),
        "at most one MTP layer": predictions <= 1,
        "pipeline parallelism beside MTP": is_pipelined
        or not (predictions and compat.COMBINED_MTP_NEEDS_STAGES),
    }
    if args.recompute_granularity == "full":
        needs |= {
            "Megatron 0.21 beside full recomputation": compat.COMBINED_1F1B_RECOMPUTES,
            "full recomputation without dropout, offloading or distributed activations": not (
                args.attention_dropout
                or args.hidden_dropout
                or args.distribute_saved_activations
                or get(args, "fine_grained_activation_offloading")
            ),
        }
    elif args.recompute_method or args.recompute_num_layers:
        needs["a granularity beside --recompute-method or --recompute-num-layers"] = False
    return needs


def _recomputed(args: Namespace) -> list[str]:
    return args.recompute_modules or []
