"""Set Megatron's arguments to what MindSpeed's mean. `given` holds all of MindSpeed's, by name."""

from pathlib import Path
from typing import Any

from megatron.core.package_info import __version__ as release

from megatron_npu.log import notice
from megatron_npu.releases import Releases

Given = dict[str, Any]
_LLAMA3_FACTOR, _LLAMA3_CONTEXT = 8.0, 8192  # Megatron's default, and its only value
_CONTEXT = "rope_scaling_original_max_position_embeddings"
_HAS_THE_FIRST_YARN = Releases(before="0.14")


class Refusal(Exception):
    """Says what to do instead."""


def indices(text: str) -> set[int]:
    return {int(word) for word in text.split(",")}


def respell_values(args: Any) -> None:
    """Values of Megatron's own flags."""
    if getattr(args, "moe_layer_freq", 1) == -1:
        args.moe_layer_freq = 1
    if getattr(args, "moe_token_dispatcher_type", None) == "alltoall_seq" and release in Releases(
        since="0.13"
    ):
        notice(
            "Megatron has replaced the dispatcher alltoall_seq by alltoall, with the same results."
        )
        args.moe_token_dispatcher_type = "alltoall"


def warn_of_an_idle_rope_factor(args: Any, given: Given) -> None:
    is_idle = not (getattr(args, "use_rope_scaling", True) or "rope_scaling_type" in given)
    if is_idle and args.rope_scaling_factor != _LLAMA3_FACTOR:
        notice(
            "--rope-scaling-factor alone scales nothing. Add --use-rope-scaling for Llama 3's "
            "scaling, or --rope-scaling-type yarn for YaRN."
        )


def _sparse_layers(args: Any) -> list[int]:
    every = args.moe_layer_freq
    return (
        every if isinstance(every, list) else [int(i % every == 0) for i in range(args.num_layers)]
    )


def first_layers_dense(args: Any, given: Given) -> None:
    if (count := given["first_k_dense_replace"]) > args.num_layers:
        raise Refusal(f"The model has only {args.num_layers} layers.")
    if count > 0 and args.num_experts:
        args.moe_layer_freq = [0] * count + _sparse_layers(args)[count:]


def without_empty_layers(args: Any, given: Given) -> None:
    layers, stages = args.num_layers, args.pipeline_model_parallel_size
    placements = (
        "num_layers_per_virtual_pipeline_stage",
        "num_virtual_stages_per_pipeline_rank",
        "num_layer_list",
    )
    if any(getattr(args, name) for name in placements):
        raise Refusal(
            "With virtual or uneven stages, lower --num-layers and place the layers with "
            "--decoder-last-pipeline-num-layers or --pipeline-model-parallel-layout."
        )
    real = sorted({*range(layers)} - given["noop_layers"])
    counts = [sum(i * stages // layers == stage for i in real) for stage in range(stages)]
    if layers % stages or not all(counts) or len(real) + len(given["noop_layers"]) != layers:
        raise Refusal("They must count from 0 in equal stages, and leave each stage a layer.")
    if args.num_experts:
        args.moe_layer_freq = [_sparse_layers(args)[i] for i in real]
    args.num_layers, args.num_layer_list = len(real), counts if stages > 1 else None


def shared_experts(args: Any, given: Given) -> None:
    if not (width := args.moe_ffn_hidden_size or args.ffn_hidden_size):
        raise Refusal("It needs --moe-ffn-hidden-size.")
    size = given["n_shared_experts"] * width or None
    if args.moe_shared_expert_intermediate_size not in (None, size):
        raise Refusal("It contradicts --moe-shared-expert-intermediate-size. Leave one out.")
    args.moe_shared_expert_intermediate_size = size


def _balancing(args: Any) -> list[str]:
    kinds = args.moe_router_load_balancing_type
    return kinds if isinstance(kinds, list) else [kinds]


def _set_balancing(args: Any, kind: str) -> None:
    is_list = isinstance(args.moe_router_load_balancing_type, list)
    args.moe_router_load_balancing_type = [kind] if is_list else kind


def normalized_weights(args: Any, given: Given) -> None:
    """A softmax over all experts, renormalised over the top k, is the softmax over the top k."""
    if args.moe_router_topk == 1 or "sinkhorn" in _balancing(args):
        raise Refusal("Megatron cannot do so for a top 1 or for sinkhorn. Leave it out.")
    is_first = args.moe_router_pre_softmax or "softmax_topk" in _balancing(args)
    if is_first and args.moe_router_score_function == "softmax" and args.moe_router_group_topk:
        raise Refusal("Megatron cannot do so after a softmax over groups. Leave it out.")
    if "softmax_topk" in _balancing(args):
        _set_balancing(args, "none")
    args.moe_router_pre_softmax = False


def loss_per_sequence(args: Any, given: Given) -> None:
    if _balancing(args) not in (["none"], ["aux_loss"], ["seq_aux_loss"]):
        raise Refusal("Use --moe-router-load-balancing-type seq_aux_loss.")
    _set_balancing(args, "seq_aux_loss")


def needs_rope_scaling(args: Any, given: Given) -> None:
    if "rope_scaling_type" not in given:
        raise Refusal("It needs --rope-scaling-type yarn.")


def rope_scaling(args: Any, given: Given) -> None:
    kind = given["rope_scaling_type"]
    if kind == "llama3" and not args.multi_latent_attention:
        if given.get(_CONTEXT, _LLAMA3_CONTEXT) != _LLAMA3_CONTEXT:
            raise Refusal(f"Megatron's Llama 3 scaling extends a context of {_LLAMA3_CONTEXT}.")
        args.use_rope_scaling = True
    elif kind == "yarn" and args.multi_latent_attention:
        _yarn(args, given)
    else:
        raise Refusal(
            f"{kind} is not available for this attention. There are llama3 without MLA, yarn with "
            "it, and on Megatron 0.21 --position-embedding-type yarn."
        )


def _yarn(args: Any, given: Given) -> None:
    if _CONTEXT not in given or args.use_rope_scaling:
        raise Refusal(f"YaRN needs --{_CONTEXT.replace('_', '-')}, and no --use-rope-scaling.")
    args.rope_type, args.rotary_scaling_factor = "yarn", args.rope_scaling_factor
    args.beta_fast, args.beta_slow = given.get("beta_fast", 32), given.get("beta_slow", 1)
    args.mscale = given.get("rope_scaling_mscale", 1.0)
    args.mscale_all_dim = given.get("rope_scaling_mscale_all_dim", 0.0)
    args.original_max_position_embeddings = given[_CONTEXT]
    if release in _HAS_THE_FIRST_YARN and args.mscale != args.mscale_all_dim:
        raise Refusal("This Megatron's YaRN needs the two mscales to be equal. Upgrade it.")
    if release in _HAS_THE_FIRST_YARN and args.max_position_embeddings != given[_CONTEXT]:
        raise Refusal("This Megatron takes --max-position-embeddings for the original context.")


def tokenized_data(args: Any, given: Given) -> None:
    raw = [
        word
        for word in args.data_path or ()
        if Path(word).exists() and not Path(f"{word}.idx").exists()
    ]
    if raw or given["handler_name"] != "GeneralPretrainHandler":
        raise Refusal(
            "Run `megatron-npu preprocess` on the corpus, and give --data-path the name of its "
            ".idx file, less that ending."
        )
