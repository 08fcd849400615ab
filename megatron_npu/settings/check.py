"""The second stage: find all that is wrong with a command line, and change nothing.

Each check yields its problems, and reads only what the user gave, so their order does not matter.
"""

import importlib
import math
from argparse import Namespace
from pathlib import Path

from megatron_npu import backends
from megatron_npu.backends import npu
from megatron_npu.errors import OptionError, Problems, SetupError, UnsupportedError
from megatron_npu.patching.targets import is_installed
from megatron_npu.settings import (
    exclusions,
    moe,
    optimizers,
    options,
    tokenizer,
    unsupported,
    variants,
)
from megatron_npu.settings.options import get
from megatron_npu.settings.options.option import flag_of

# The options of legacy's MoE layer, and the nearest flag of a core model's.
_CORE_HAS = {
    "moe_train_capacity_factor": "--moe-expert-capacity-factor",
    "expert_interval": "--moe-layer-freq",
    "noisy_gate_policy": "--moe-input-jitter-eps",
}


def check(args: Namespace) -> Problems:
    yield from _legacy_models(args)
    yield from check_model(args)
    for row in exclusions.FOR_RUNS:
        yield from row.problems(args)
    yield from optimizers.check(args)
    yield from _profiling(args)
    yield from _virtual_stages(args)
    yield from _attention(args)
    yield from tokenizer.check(args)
    yield from _high_availability(args)
    yield from _grouped_experts(args)
    if get(args, "fsdp2_config_path") and not get(args, "use_torch_fsdp2"):
        yield OptionError("--fsdp2-config-path is for FSDP2. Add --use-torch-fsdp2.")
    if get(args, "lora_modules_to_save"):
        yield UnsupportedError(
            "--lora-modules-to-save is not supported: only adapters are trained."
        )


def check_model(settings: object) -> Problems:
    """The checks that a command line and a TransformerConfig share."""
    yield from unsupported.check(settings)
    yield from _uneven_stages(settings)
    yield from moe.check(settings)
    yield from variants.check(settings)
    for row in exclusions.FOR_MODELS:
        yield from row.problems(settings)


def _uneven_stages(settings: object) -> Problems:
    if (counts := get(settings, "num_layer_list")) is None:
        return
    stages, layers = get(settings, "pipeline_model_parallel_size"), get(settings, "num_layers")
    if len(counts) != stages or sum(counts) != layers:
        yield OptionError(
            f"num_layer_list {counts} must have an entry for each of the {stages} pipeline stages, "
            f"and they must add up to the {layers} layers."
        )


def _legacy_models(args: Namespace) -> Problems:
    if not get(args, "use_legacy_models"):
        for name, nearest in _CORE_HAS.items():
            if get(args, name):
                yield UnsupportedError(
                    f"{flag_of(name)} is for --use-legacy-models. The nearest for a core model is "
                    f"{nearest}."
                )
    elif not is_installed("megatron.legacy.model"):
        yield SetupError(
            "--use-legacy-models needs megatron.legacy, which no wheel has. Put a Megatron-LM "
            "checkout of 0.12 to 0.17 on PYTHONPATH, or turn your checkpoint into a core one with "
            "`megatron-npu convert`."
        )


def profiles_with_the_backend(args: Namespace) -> bool:
    """Megatron's own use of torch.profiler works, except on the older torch_npu releases."""
    is_megatrons = backends.activate().name != "npu" and get(args, "use_pytorch_profiler")
    return bool(get(args, "profile")) and not is_megatrons


def _profiling(args: Namespace) -> Problems:
    if backends.activate().name != "cuda" and get(args, "record_memory_history"):
        yield UnsupportedError(
            "--record-memory-history uses CUDA's tools. Use --profile --profile-with-memory."
        )
    if not profiles_with_the_backend(args):
        return
    if not 0 <= args.profile_step_start < args.profile_step_end:
        yield OptionError(
            f"--profile-step-end {args.profile_step_end} must be above --profile-step-start "
            f"{args.profile_step_start}, and neither may be negative."
        )
    if get(args, "pytorch_profiler_collect_chakra"):
        yield UnsupportedError(
            "--pytorch-profiler-collect-chakra needs --use-pytorch-profiler, off the npu backend."
        )


def _virtual_stages(args: Namespace) -> Problems:
    per_stage = get(args, "num_layers_per_virtual_pipeline_stage")
    if per_stage and per_stage * args.pipeline_model_parallel_size == args.num_layers:
        yield OptionError(
            f"--num-layers-per-virtual-pipeline-stage {per_stage} gives each rank one stage, so "
            "nothing is interleaved. Lower it, or leave it out."
        )
    is_on_npu = backends.activate().name == "npu"
    if is_on_npu and get(args, "variable_seq_lengths") and is_interleaved(args):
        yield UnsupportedError(
            "--variable-seq-lengths has the stages exchange shapes in a batch, which HCCL does not "
            "support with virtual stages. Leave one of the two out."
        )


def is_interleaved(args: Namespace) -> bool:
    """Whether a rank will hold several stages, by any of the three ways to ask for that."""
    if layout := get(args, "pipeline_model_parallel_layout"):
        module = importlib.import_module("megatron.core.transformer.pipeline_parallel_layer_layout")
        stages = module.PipelineParallelLayerLayout.get_num_stages_from_str(layout)
        return stages > args.pipeline_model_parallel_size
    per_rank = get(args, "num_virtual_stages_per_pipeline_rank") or 1
    return per_rank > 1 or bool(get(args, "num_layers_per_virtual_pipeline_stage"))


def _attention(args: Namespace) -> Problems:
    heads, groups = get(args, "num_attention_heads"), get(args, "num_query_groups")
    if get(args, "group_query_attention") and heads and groups and heads % groups:
        yield OptionError(f"--num-query-groups {groups} must divide the {heads} attention heads.")
    if get(args, "use_partial_rope") and get(args, "rotary_percent") not in (None, 0.5, 1):
        yield OptionError("--use-partial-rope means --rotary-percent 0.5. Leave one out.")
    if get(args, "square_alibi_mask") and not get(args, "fill_neg_inf"):
        yield UnsupportedError(
            "--square-alibi-mask alone would let each token see those after it. Add "
            "--fill-neg-inf, or leave it out."
        )
    if (reach := get(args, "pre_tockens")) is None:
        return
    window = options.value(args, "sliding_window") or math.inf
    if reach < min((args.seq_length or 0) - 1, window):
        yield UnsupportedError(
            f"--pre-tockens {reach} would skip blocks of keys that the mask shows. For a window, "
            f"pass --sliding-window {reach}; otherwise leave it out."
        )


def _grouped_experts(args: Namespace) -> Problems:
    is_grouped = get(args, "num_experts") and get(args, "moe_grouped_gemm")
    runs_backward = is_grouped and options.fuses(args, "grouped_matmul") and not args.skip_train
    if runs_backward and backends.activate().name == "npu" and not npu.splits_inner_dimension():
        yield SetupError(
            f"Training with --moe-grouped-gemm needs torch_npu {npu.GROUPED_BACKWARD} or later: "
            "an older one fails in the backward pass. Upgrade it, or pass --disable-ops "
            "grouped_matmul."
        )


def _high_availability(args: Namespace) -> Problems:
    if not get(args, "enable_high_availability"):
        if get(args, "enable_optimizer_state_local_copy"):
            yield OptionError("The optimizer's local copy needs --enable-high-availability.")
        return
    for kind, size in _data_parallel_sizes(args).items():
        if size % 2:
            yield OptionError(
                f"High availability pairs the replicas, and the {kind} size is {size}. Choose a "
                "layout in which it is even."
            )
    if not args.save:
        yield OptionError("High availability writes to --save. Name a folder that all nodes share.")
    elif args.finetune or Path(args.load or args.save).resolve() != Path(args.save).resolve():
        yield OptionError(
            "A restart must resume from --save, so --load must name that folder too. To start from "
            "other weights, pass --pretrained-checkpoint in the place of --finetune."
        )


def _data_parallel_sizes(args: Namespace) -> dict[str, int]:
    stage = args.world_size // args.pipeline_model_parallel_size
    sizes = {"data-parallel": stage // args.tensor_model_parallel_size}
    if args.num_experts:
        tensor = args.expert_tensor_parallel_size or args.tensor_model_parallel_size
        sizes["expert-data-parallel"] = stage // (tensor * args.expert_model_parallel_size)
    return sizes
