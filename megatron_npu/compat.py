"""Every difference between Megatron's releases that our code meets at run time, by name.

Other modules ask `if compat.HAS_ALLTOALL_SEQ:` or call a function here, and never compare
versions or inspect a signature themselves. Which patches a release gets is another matter: each
patch states that in its `releases`, which may be one of the traits below.
"""

import functools
import importlib
import inspect
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from megatron_npu.patching import shadowing
from megatron_npu.releases import Releases, find_megatron

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe.router import TopKRouter
    from megatron.core.transformer.multi_latent_attention import MLASelfAttention
    from torch import Tensor
    from torch.distributed import ProcessGroup


@functools.cache
def release() -> str:
    """The version of the installed Megatron, such as "0.21.0"."""
    return find_megatron()[0]


class Trait(Releases):
    """A range of releases that is true if the installed Megatron is among them."""

    def __bool__(self) -> bool:
        return release() in self


@functools.lru_cache(maxsize=64)
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _taken_by(function: Callable[..., Any], **offered: Any) -> dict[str, Any]:
    """Return those of the keywords that the installed release's `function` takes."""
    parameters = _parameters(function)
    return {name: value for name, value in offered.items() if name in parameters}


# megatron.core: layers, parallelism and the optimizer.

# `extensions.transformer_engine` imports Transformer Engine (TE) with no fallback.
TE_EXTENSION_NEEDS_TE = Trait(before="0.13")
# Layer specs get their classes from a `TESpecProvider`.
HAS_TE_SPEC_PROVIDER = Trait(since="0.13")
# A module, its DDP wrapper and its optimizer accept process groups other than the global ones.
HAS_GROUPS_PER_MODULE = Trait(since="0.14")
# A model keeps its process groups in `pg_collection`, where the training loop looks for them.
MODEL_HAS_PG_COLLECTION = Trait(since="0.15")
# The global tensor-parallel rank decides who counts a replicated parameter in the gradient norm.
GRAD_NORM_USES_GLOBAL_TP_RANK = Trait(before="0.16")
# The distributed optimizer pairs saved parameter groups with its own by their order.
LOADS_PARAM_GROUPS_BY_POSITION = Trait(before="0.14")
# A torch_dist checkpoint has the optimizer's groups and step from the first rank alone.
SAVES_THE_FIRST_RANKS_PARAM_GROUPS = Trait(before="0.14")
# RoPE reads from the config that MLA interleaves its channels. Later the caller says so.
ROPE_INFERS_MLA = Trait(before="0.19")
# For packed input, RoPE may get one row of angles per token, as multimodal RoPE makes them.
ROPE_ANGLES_MAY_BE_PER_TOKEN = Trait(since="0.15")
# MLA gives RoPE the unpadded lengths of packed sequences.
MLA_ROPE_IGNORES_PADDING = Trait(before="0.14")
# A layer indexes a `cp_comm_type` list with its number, which counts from 1.
CP_COMM_TYPE_IS_OFF_BY_ONE = Trait(before="0.17")
# Attention makes its sinks on the host, and does not initialise the learned ones.
SINKS_ARE_LEFT_ON_THE_HOST = Trait(since="0.15", before="0.16")
# A sequential expert adds its bias in place to the output of its second linear layer.
EXPERT_ADDS_BIAS_IN_PLACE = Trait(since="0.15")
# An MoE layer has its dispatcher move the tokens in one call, and later in three steps.
DISPATCHES_IN_ONE_CALL = Trait(before="0.13")
DISPATCHES_IN_STEPS = Trait(since="0.13")

# The schedule gives the router's losses the factor that the average over CP ranks takes away.
SCHEDULE_SCALES_ROUTER_LOSSES_FOR_CP = Trait(since="0.16")
# The schedule divides a micro-batch's loss by its tokens even if there are none.
SCHEDULE_DIVIDES_BY_NO_TOKENS = Trait(before="0.15")
# Multi-token prediction divides its loss by the tokens on this context-parallel rank.
MTP_LOSS_IS_PER_CP_RANK = Trait(before="0.21")
# A router's `routing` takes a `padding_mask`.
ROUTER_TAKES_PADDING = Trait(since="0.16")
# A GPT's `forward` leaves the output layer and the loss to `_postprocess`.
GPT_HAS_POSTPROCESS = Trait(since="0.13")
# Multi-token prediction reads its logits, to count how many of its guesses are right.
MTP_COUNTS_ACCEPTANCES = Trait(since="0.19")
# Several instances of the distributed optimizer share one gradient norm, and exclude experts.
OPTIMIZER_INSTANCES_LACK_GROUPS = Trait(before="0.13")

# Sparse attention has the absorbed form, and the gated delta net takes packed input.
HAS_ATTENTION_VARIANTS = Trait(since="0.19")
# Without sequence parallelism, the tensor ranks sum the gradient of the delta net's gated norm.
DELTA_NET_SUMS_ITS_NORM = Trait(since="0.21")

# For each module that Megatron moved: its earlier path, and the releases that have it there.
MOVED_MODULES = {
    "megatron.core.activation_policy.offload.fine_grained_activation_offload": (
        "megatron.core.pipeline_parallel.fine_grained_activation_offload",
        Trait(before="0.21"),
    ),
    "megatron.core.activation_policy.recompute.checkpointing": (
        "megatron.core.tensor_parallel.random",
        Trait(before="0.21"),
    ),
    "megatron.core.ops.loss.cross_entropy": (
        "megatron.core.tensor_parallel.cross_entropy",
        Trait(before="0.21"),
    ),
    "megatron.core.ops.norm.fused_layer_norm": (
        "megatron.core.fusions.fused_layer_norm",
        Trait(before="0.21"),
    ),
    "megatron.core.ops.norm.torch_norm": (
        "megatron.core.transformer.torch_norm",
        Trait(before="0.21"),
    ),
}

# Attributes that older releases lack, each with the value that describes how those behave.
_NEWER_ATTRIBUTES = {
    "attention_output_gate": False,  # of TransformerConfig
    "fast_cache_load": False,  # of a dataset's config, from 0.16
    "gtp_remat_size": 1,  # of a linear layer, from 0.19
    "is_hash_layer": False,  # of a router, from 0.21
    "local_cp_size": None,  # of PackedSeqParams, from 0.16
    "output_dtype": None,  # of a linear layer, from 0.20
    "reshard_after_forward": True,  # of FSDP's config, from 0.13
    "softcap": None,  # of DotProductAttention, from 0.20
    "softmax_offset": None,  # of DotProductAttention, from 0.15
    "use_mup": False,  # of TransformerConfig
    "window_size": None,  # of FusedScaleMaskSoftmax, from 0.15
}


def installed_path(module: str) -> str:
    """Return where the installed release keeps one of `MOVED_MODULES`."""
    earlier_path, is_there = MOVED_MODULES[module]
    return earlier_path if is_there else module


def newer_attribute(owner: object, name: str) -> Any:
    """Read an attribute that only newer releases have. It must be in `_NEWER_ATTRIBUTES`."""
    return getattr(owner, name, _NEWER_ATTRIBUTES[name])


def tensor_parallel_group(layer: object) -> "ProcessGroup":
    """Return a layer's tensor-parallel group, which is a global in 0.12 and later its attribute."""
    if (group := getattr(layer, "tp_group", None)) is not None:
        return group
    from megatron.core import parallel_state

    if getattr(layer, "is_expert", False):
        return parallel_state.get_expert_tensor_parallel_group()
    return parallel_state.get_tensor_model_parallel_group()


def communicate(mapping: Callable[..., "Tensor"], x: "Tensor", group: "ProcessGroup") -> "Tensor":
    """Call a collective of `tensor_parallel.mappings`. In 0.12 some know only the global group."""
    return mapping(x, **_taken_by(mapping, group=group))


def linear_keywords(layer_class: Any, tp_group: "ProcessGroup") -> dict[str, Any]:
    """Return the keywords that build a parallel linear layer on `tp_group`, with split input."""
    return _taken_by(layer_class.__init__, input_is_parallel=True, tp_group=tp_group)


def sharding_keywords(
    function: Callable[..., Any],
    tp_group: "ProcessGroup",
    dp_cp_group: "ProcessGroup | None" = None,
) -> dict[str, Any]:
    """Return the groups that a builder of sharded state dicts takes from 0.16, as keywords."""
    return _taken_by(function, tp_group=tp_group, dp_cp_group=dp_cp_group)


def stage_keywords(
    function: Callable[..., Any], vp_stage: int | None, pp_rank: int | None = None
) -> dict[str, Any]:
    """Return the keywords that name a pipeline stage: `vp_stage` from 0.13, `pp_rank` from 0.15."""
    return _taken_by(function, vp_stage=vp_stage, pp_rank=pp_rank)


def virtual_stage(given: int | None) -> int | None:
    """Return the virtual stage that a module was given. In 0.12 it is a global."""
    from megatron.core import parallel_state

    is_global = Trait(before="0.13")
    return parallel_state.get_virtual_pipeline_model_parallel_rank() if is_global else given


def rope_keywords(function: Callable[..., Any], **keywords: Any) -> dict[str, Any]:
    """Return those keywords that `apply_rotary_pos_emb` takes. It gained some in 0.13 to 0.20."""
    return _taken_by(function, **keywords)


def raw_loss_keywords(function: Callable[..., Any], raw_loss: "Tensor") -> dict[str, Any]:
    """From 0.21 Megatron also logs the indexer's loss without its coefficient."""
    return _taken_by(function, raw_loss=raw_loss)


def delta_net_forward() -> str:
    """Name the method that runs the gated delta net's operators, also when it is recomputed."""
    return "forward_pre_attn_and_core_attn" if Trait(since="0.20") else "forward"


def variant_specs() -> Any:
    """Return the module with the layer specs of sparse and linear attention, which 0.12 lacks."""
    name = "megatron.core.models.gpt.experimental_attention_variant_module_specs"
    return importlib.import_module(name)


def decoder_block_spec(
    config: "TransformerConfig", use_te: bool, qk_l2_norm: bool, vp_stage: int | None = None
) -> Any:
    """Return the spec of a GPT's layers, passing each release the keywords that it takes."""
    from megatron.core.models.gpt import gpt_layer_specs

    if getattr(config, "experimental_attention_variant", None):
        specs = variant_specs()
        return specs.get_transformer_block_with_experimental_attention_variant_spec(
            config, vp_stage
        )
    build = gpt_layer_specs.get_gpt_decoder_block_spec
    offered = {
        "normalization": config.normalization,
        "qk_l2_norm": qk_l2_norm,
        "vp_stage": vp_stage,
    }
    return build(config, use_te, **_taken_by(build, **offered))


def group_collection(
    groups: Mapping[str, Any], class_in_0_14: str = "ModelCommProcessGroups"
) -> Any:
    """Put process groups into Megatron's collection. 0.14 has a class for each of their uses."""
    if not HAS_GROUPS_PER_MODULE:
        return SimpleNamespace(**groups)
    from megatron.core import process_groups_config

    collection_class = getattr(process_groups_config, "ProcessGroupCollection", None)
    if collection_class is None:
        collection_class = getattr(process_groups_config, class_in_0_14)
    collection = collection_class()
    for name in collection_class.__dataclass_fields__:
        setattr(collection, name, groups.get(name))
    return collection


def group_keywords(function: Callable[..., Any], groups: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords by which `function` takes collections of process groups, from 0.14."""
    if not HAS_GROUPS_PER_MODULE:
        return {}
    return _taken_by(
        function,
        pg_collection=group_collection(groups),
        model_comm_pgs=group_collection(groups),
        grad_comm_pgs=group_collection(groups, "GradCommProcessGroups"),
        grad_finalize_pgs=group_collection(groups, "GradFinalizeProcessGroups"),
    )


def groups_of_attention(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Find the process groups among the arguments of DotProductAttention after `cp_comm_type`.

    0.12 passes none. 0.13 and 0.14 call them `model_comm_pgs`, and later releases `pg_collection`.
    """
    if args:
        return args[0]
    return kwargs.get("pg_collection", kwargs.get("model_comm_pgs"))


def group_of_fsdp(args: Sequence[Any], kwargs: Mapping[str, Any]) -> "ProcessGroup | None":
    """Find the process group among the arguments of FSDP's wrapper after `sub_modules_to_wrap`.

    From 0.14 `disable_bucketing` comes before it.
    """
    position = 1 if Trait(since="0.14") else 0
    return args[position] if len(args) > position else kwargs.get("process_group")


def local_attention_has_windows(config: "TransformerConfig") -> bool:
    """Whether Megatron's own DotProductAttention accepts a sliding window, as from 0.15."""
    return hasattr(config, "window_attn_skip_freq")


def mla_key_down_projection(attention: "MLASelfAttention") -> Any:
    """Return the layer that compresses MLA's keys. From 0.17 it may compress the queries too."""
    return getattr(attention, "linear_qkv_down_proj", None) or attention.linear_kv_down_proj


def router_group(router: "TopKRouter") -> "ProcessGroup":
    """Return the ranks over which a micro-batch's positions are split, a global in 0.12."""
    from megatron.core import parallel_state

    group = getattr(router, "tp_cp_group", None)
    return parallel_state.get_tensor_and_context_parallel_group() if group is None else group


def balancing_inputs(
    router: "TopKRouter", logits: "Tensor", routing_map: "Tensor"
) -> "tuple[Tensor, Tensor]":
    """Return the scores and the choices [tokens, experts] that a balancing loss is made of.

    0.12 counts the routes that were taken. Later releases count each token's highest scores.
    """
    from megatron.core.transformer.moe import moe_utils

    if Trait(before="0.13"):
        return router.compute_routing_scores_for_aux_loss(logits), routing_map
    if Trait(before="0.14"):
        return router.compute_routing_scores_for_aux_loss(logits)
    compute = moe_utils.compute_routing_scores_for_aux_loss
    chosen, scores = compute(logits, router.topk, router.score_function)
    return scores, chosen


def attach_router_loss(
    router: "TopKRouter", probs: "Tensor", name: str, loss: "Tensor", weight: "Tensor | float"
) -> "Tensor":
    """Log this rank's share of a loss, and attach the gradient of `weight * loss` to `probs`."""
    from megatron.core.transformer.moe import moe_utils

    config, group = router.config, router_group(router)
    if Trait(since="0.14"):
        with shadowing(router, calculate_per_token_loss=False):  # `weight` has seen to that
            attach = router.attach_and_log_load_balancing_loss
            return attach(probs, weight, weight * loss, name, group)
    layers = config.num_layers + ((config.mtp_num_layers or 0) if Trait(since="0.13") else 0)
    moe_utils.save_to_aux_losses_tracker(name, loss, router.layer_number, layers, group)
    return moe_utils.MoEAuxLossAutoScaler.apply(probs, weight * loss)


def grads_for_norm(optimizer: "MegatronOptimizer") -> "list[Tensor]":
    """Return the gradients that this rank counts in the norm. 0.19 renamed the method."""
    if hasattr(optimizer, "get_grads_for_grad_norm"):
        return optimizer.get_grads_for_grad_norm()
    return optimizer.get_main_grads_for_grad_norm()


def logits_are_observed() -> bool:
    """Whether Megatron's tensor observation, which came with 0.20, is recording the logits."""
    observation = sys.modules.get("megatron.core.tensor_observation")
    names = ("output_logits", "mtp_logits")
    return observation is not None and any(map(observation.is_observing_tensor, names))


def needs_serialization_format(write_item: Callable[..., Any]) -> bool:
    """Whether torch's `_write_item` has the parameter that Megatron 0.12 does not pass."""
    return "serialization_format" in _parameters(write_item)


# Settings that only some releases honour.

COMBINED_1F1B_RECOMPUTES = Trait(since="0.21")
COMBINED_1F1B_REUSES_WEIGHTS = Trait(since="0.16")
COMBINED_MTP_NEEDS_STAGES = Trait(since="0.16", before="0.18")
HAS_ALLTOALL_SEQ = Trait(before="0.13")
HAS_COMBINED_1F1B = Trait(since="0.14")
HAS_OWN_ASYNC_SAVE = Trait(before="0.20")
HAS_MUON = Trait(since="0.18")
HAS_QK_CLIP = Trait(since="0.16")
HAS_PIPELINE_LAYOUTS = Trait(since="0.13")
HAS_SQRTSOFTPLUS = Trait(since="0.18")
# It has one mscale, and reads the context before its extension from max_position_embeddings.
HAS_THE_FIRST_YARN = Trait(before="0.14")
FUSED_MLA_HAS_TP = Trait(since="0.19")
HOST_OPTIMIZER_LOADS_EXACTLY = Trait(since="0.21")
LEGACY_HAS_VIRTUAL_STAGES = Trait(before="0.13")
LOCAL_LAYERS_GROUP_EXPERTS = Trait(before="0.17")
MTP_HAS_CP = Trait(since="0.14")
OFFLOADS_ACTIVATIONS = Trait(since="0.16")
OVERLAPS_EXPERTS_WEIGHT_GRADIENTS = Trait(since="0.18")
# Earlier, the scale of MLA's softmax reads `mscale` in the place of `mscale_all_dim`.
TELLS_THE_MSCALES_APART = Trait(since="0.14")
# The arguments that define a model, and that not every release computes.
COMPUTES = {
    "activation_func_clamp_value": Trait(since="0.15"),
    "attn_logit_softcapping": Trait(since="0.20"),
    "experimental_attention_variant": HAS_ATTENTION_VARIANTS,
    "moe_shared_expert_gate": Trait(since="0.16"),
    "quick_geglu": Trait(since="0.15"),
    "window_attn_skip_freq": Trait(since="0.15"),
    "yarn_beta_fast": Trait(since="0.15"),
}


# megatron.training.

HAS_CORE_TOKENIZERS = Trait(since="0.15")
# The modules that define a `build_tokenizer`. The first that a release has is the one it uses.
TOKENIZER_BUILDERS = {
    "megatron.training.tokenizer.tokenizer": Trait(before="0.17"),
    "megatron.core.tokenizers.text.utils.build_tokenizer": Trait(since="0.15", before="0.17"),
    "megatron.core.tokenizers.utils.build_tokenizer": Trait(since="0.17"),
}
# Later releases sum a logged loss over the data-parallel ranks themselves.
SCRIPT_REDUCES_THE_LOGGED_LOSS = Trait(before="0.13")
# The script counts a micro-batch's tokens over the CP ranks, and the schedule scales for that.
SCHEDULE_SCALES_THE_LOSS_FOR_CP = Trait(before="0.13")


def opener_of_trackers(checkpointing: Any) -> tuple[Any, str]:
    """Return the owner and the name of the function with which that module opens the tracker."""
    if Trait(since="0.19"):
        return checkpointing.maybe_msc, "open"
    return checkpointing, "open_file" if Trait(since="0.13") else "open"


def counters(args: Namespace) -> Any:
    """The object that holds the run's iteration and its counts of samples and FLOPs."""
    if Trait(before="0.21"):
        return args
    return importlib.import_module("megatron.training.global_vars").get_train_state()


def validation_settings(args: Namespace) -> Any:
    """The object that holds `eval_iters` and the other settings of evaluation."""
    if Trait(before="0.21"):
        return args
    return importlib.import_module("megatron.training.global_vars").get_run_config().validation


def padded_vocab_size(args: Namespace) -> int | None:
    """The size of the model's vocabulary, which from 0.20 may be in the run's config alone."""
    size = getattr(args, "padded_vocab_size", None)
    if size is None and Trait(since="0.20"):
        global_vars = importlib.import_module("megatron.training.global_vars")
        return global_vars.get_run_config().tokenizer.padded_vocab_size
    return size


def flops_of_a_batch(args: Namespace, samples: int) -> float:
    """Megatron's count for this many samples, from which it logs the throughput."""
    training = importlib.import_module("megatron.training.training")
    if Trait(before="0.21"):
        return training.num_floating_point_operations(args, samples)
    model = importlib.import_module("megatron.training.global_vars").get_run_config().model
    return training.num_floating_point_operations(model, samples, sequence_length=args.seq_length)


def pretrain(
    datasets: Callable[..., Any],
    build_model: Callable[..., Any],
    forward_step: Callable[..., Any],
    defaults: dict[str, Any],
    check_args: Callable[[Namespace], None],
) -> None:
    """Parse the command line and run Megatron's `pretrain`, as this release's GPT script does.

    From 0.19 Megatron builds the model itself. Before 0.18 it also parses, so that `check_args`
    is not called.
    """
    training = importlib.import_module("megatron.training")
    kind = importlib.import_module("megatron.core.enums").ModelType.encoder_or_decoder
    if Trait(before="0.18"):
        training.pretrain(datasets, build_model, kind, forward_step, args_defaults=defaults)
        return
    args = training.arguments.parse_and_validate_args(args_defaults=defaults)
    check_args(args)
    utils = importlib.import_module("megatron.training.argument_utils")
    if Trait(before="0.19"):
        config = utils.pretrain_cfg_container_from_args(args)
        training.pretrain(config, datasets, build_model, kind, forward_step)
        return
    config = utils.pretrain_cfg_container_from_args(args, utils.gpt_config_from_args(args))
    if Trait(since="0.20"):
        training.global_vars.set_run_config(config)
    if Trait(since="0.20", before="0.21"):
        training.global_vars.initialize_runtime_services(args, training=True)
        utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
    training.pretrain(config, datasets, kind, forward_step)
