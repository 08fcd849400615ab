"""Set Megatron's arguments to what MindSpeed's mean. `given` holds all of MindSpeed's, by name."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from megatron_npu import compat
from megatron_npu.log import notice
from megatron_npu.settings.defaults import defaults
from megatron_npu.settings.moe import balancing, set_balancing
from megatron_npu.settings.options import get
from megatron_npu.settings.options.option import flag_of

Given = dict[str, Any]


class Refusal(Exception):
    """Says what to do instead."""


def assign(args: Namespace, name: str, value: Any) -> None:
    """Set one of Megatron's arguments, unless the user has given it another value."""
    if not hasattr(args, name):
        raise Refusal(f"It needs a Megatron that has {flag_of(name)}. Upgrade it.")
    if getattr(args, name) not in (value, defaults.get(name)):
        raise Refusal(f"It contradicts {flag_of(name)}. Leave one out.")
    setattr(args, name, value)


def alias(theirs: str, ours: str) -> Callable[[Namespace, Given], None]:
    """The translation of a flag that has another name here. In MindSpeed 0 means "not set"."""
    return lambda args, given: assign(args, ours, given[theirs]) if given[theirs] else None


def router_in_fp32(args: Namespace, given: Given) -> None:
    assign(args, "moe_router_dtype", "fp32")


def softmax_scale(args: Namespace, given: Given) -> None:
    if given["query_pre_attn_scalar"] <= 0 or args.multi_latent_attention:
        raise Refusal("It must be positive, and MLA has a scale of its own.")
    args.softmax_scale = given["query_pre_attn_scalar"] ** -0.5


def pai_router(args: Namespace, given: Given) -> None:
    """`pai_megatron_aux_loss` is a softmax over all experts, their top k, and the usual loss."""
    if args.moe_router_group_topk or args.moe_router_topk_scaling_factor not in (None, 1):
        notice("As in MindSpeed, pai_megatron_aux_loss uses no groups and no scaling factor.")
    for name in ("norm_topk_prob", "seq_aux"):
        if given.pop(name, False):
            notice(f"As in MindSpeed, {flag_of(name)} has no effect under pai_megatron_aux_loss.")
    set_balancing(args, "aux_loss")
    args.moe_router_pre_softmax, args.moe_router_score_function = True, "softmax"
    args.moe_router_num_groups = args.moe_router_group_topk = None
    args.moe_router_topk_scaling_factor = None


def indices(text: str) -> set[int]:
    return {int(word) for word in text.split(",")}


def _moe_layers(args: Namespace) -> list[int]:
    """A 1 for each MoE layer. A list stays as given, so that a wrong length is not hidden."""
    if isinstance(every := args.moe_layer_freq, list):
        return every
    if every < 1:
        raise Refusal("It needs a --moe-layer-freq of at least 1.")
    return [int(i % every == 0) for i in range(args.num_layers)]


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
    # A layout may have an empty virtual stage, or a last stage that only predicts further tokens.
    has_mtp_alone = bool(args.mtp_num_layers) and all(counts[:-1]) and not counts[-1]
    if has_mtp_alone and not compat.HAS_PIPELINE_LAYOUTS:
        raise Refusal("A stage with MTP alone needs Megatron 0.13. Upgrade, or give it a layer.")
    needs_layout = stages > ranks or has_mtp_alone
    is_filled = all(counts) or needs_layout
    if not (is_even and is_filled) or len(real) + len(given["noop_layers"]) != layers:
        raise Refusal("They must count from 0 in equal stages, and leave each stage a layer.")
    if args.num_experts:
        args.moe_layer_freq = [_moe_layers(args)[i] for i in real]
    if get(args, "linear_attention_freq") or get(args, "window_attn_skip_freq"):
        raise Refusal("It would shift the pattern of the layers. Use --num-layer-list.")
    args.num_layers = len(real)
    args.num_layers_per_virtual_pipeline_stage = args.num_virtual_stages_per_pipeline_rank = None
    if needs_layout:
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
    is_unread = not {"aux_loss", "softmax_topk"} & set(balancing(args))
    if is_unread and args.moe_router_pre_softmax and args.moe_router_score_function == "softmax":
        notice(
            "--norm-topk-prob applies under every balancing type here. Under this one MindSpeed "
            "ignores it, so leave it out to get MindSpeed's weights."
        )
    if "softmax_topk" in balancing(args):
        set_balancing(args, "none")
    if "aux_loss" in balancing(args) and args.moe_router_topk_scaling_factor not in (None, 1):
        notice(
            "--moe-router-topk-scaling-factor applies after --norm-topk-prob here. Under aux_loss "
            "MindSpeed cancels it, so leave it out to get MindSpeed's weights."
        )
    args.moe_router_pre_softmax = False


def loss_per_sequence(args: Namespace, given: Given) -> None:
    if balancing(args) not in (["none"], ["aux_loss"], ["seq_aux_loss"]):
        raise Refusal("Use --moe-router-load-balancing-type seq_aux_loss.")
    set_balancing(args, "seq_aux_loss")
