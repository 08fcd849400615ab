"""Set Megatron's arguments to what MindSpeed's mean. `given` holds all of MindSpeed's, by name."""

from argparse import Namespace
from typing import Any

from megatron_npu import compat
from megatron_npu.settings.moe import balancing, set_balancing

Given = dict[str, Any]


class Refusal(Exception):
    """Says what to do instead."""


def indices(text: str) -> set[int]:
    return {int(word) for word in text.split(",")}


def _moe_layers(args: Namespace) -> list[int]:
    """A 1 for each MoE layer, and a 0 for each dense one."""
    every = args.moe_layer_freq
    return (
        every if isinstance(every, list) else [int(i % every == 0) for i in range(args.num_layers)]
    )


def first_layers_dense(args: Namespace, given: Given) -> None:
    if (count := given["first_k_dense_replace"]) > args.num_layers:
        raise Refusal(f"The model has only {args.num_layers} layers.")
    if count > 0 and args.num_experts:
        args.moe_layer_freq = [0] * count + _moe_layers(args)[count:]


def without_empty_layers(args: Namespace, given: Given) -> None:
    """Drop the layers that only pad the stages, and place the others as they were."""
    if args.num_layer_list or getattr(args, "pipeline_model_parallel_layout", None):
        raise Refusal("The layers are placed already. Leave it out, and lower --num-layers.")
    layers, ranks = args.num_layers, args.pipeline_model_parallel_size
    stages = ranks * (args.num_virtual_stages_per_pipeline_rank or 1)
    if per_stage := args.num_layers_per_virtual_pipeline_stage:
        stages = max(layers // per_stage, ranks)
    if stages > ranks and not compat.HAS_PIPELINE_LAYOUTS:
        raise Refusal("Beside virtual stages it needs Megatron 0.13. Upgrade, or leave those out.")
    real = sorted({*range(layers)} - given["noop_layers"])
    counts = [sum(i * stages // layers == stage for i in real) for stage in range(stages)]
    is_even = layers % stages == stages % ranks == 0
    if not (is_even and all(counts)) or len(real) + len(given["noop_layers"]) != layers:
        raise Refusal("They must count from 0 in equal stages, and leave each stage a layer.")
    if args.num_experts:
        args.moe_layer_freq = [_moe_layers(args)[i] for i in real]
    args.num_layers = len(real)
    args.num_layers_per_virtual_pipeline_stage = args.num_virtual_stages_per_pipeline_rank = None
    if stages > ranks:
        decoder = "|".join("t" * count for count in counts)
        args.pipeline_model_parallel_layout = f"E{decoder}{'m' * (args.mtp_num_layers or 0)}L"
    elif stages > 1:
        args.num_layer_list = counts


def shared_experts(args: Namespace, given: Given) -> None:
    if not (width := args.moe_ffn_hidden_size or args.ffn_hidden_size):
        raise Refusal("It needs --moe-ffn-hidden-size.")
    size = given["n_shared_experts"] * width or None
    if args.moe_shared_expert_intermediate_size not in (None, size):
        raise Refusal("It contradicts --moe-shared-expert-intermediate-size. Leave one out.")
    args.moe_shared_expert_intermediate_size = size


def normalized_weights(args: Namespace, given: Given) -> None:
    """A softmax over all experts, renormalised over the top k, is the softmax over the top k."""
    if args.moe_router_topk == 1 or "sinkhorn" in balancing(args):
        raise Refusal("Megatron cannot do so for a top 1 or for sinkhorn. Leave it out.")
    is_first = args.moe_router_pre_softmax or "softmax_topk" in balancing(args)
    if is_first and args.moe_router_score_function == "softmax" and args.moe_router_group_topk:
        raise Refusal("Megatron cannot do so after a softmax over groups. Leave it out.")
    if "softmax_topk" in balancing(args):
        set_balancing(args, "none")
    args.moe_router_pre_softmax = False


def loss_per_sequence(args: Namespace, given: Given) -> None:
    if balancing(args) not in (["none"], ["aux_loss"], ["seq_aux_loss"]):
        raise Refusal("Use --moe-router-load-balancing-type seq_aux_loss.")
    set_balancing(args, "seq_aux_loss")
