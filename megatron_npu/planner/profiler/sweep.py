"""Measure the blocks under each layout that these ranks can form, as far as memory lasts."""

import argparse
import copy
import gc
import io
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from megatron_npu import backends, compat
from megatron_npu.backends.groups import init_process_group
from megatron_npu.data.megatron_tokenizer import vocabulary_size
from megatron_npu.errors import OptionError, SetupError
from megatron_npu.features.gpt_script import build_model
from megatron_npu.log import is_first_rank
from megatron_npu.patching import shadowing
from megatron_npu.planner.profile import NAME, Hardware, Model, Optimizer, Point, Profile
from megatron_npu.planner.profiler.blocks import Sample
from megatron_npu.planner.profiler.collectives import measure_links
from megatron_npu.planner.profiler.meters import largest
from megatron_npu.planner.profiler.settings import ProfilerSettings
from megatron_npu.settings.architecture import moe_layers
from megatron_npu.settings.exclusions import PLANNER
from megatron_npu.settings.mindspeed.corpus import BLENDS

# isort: split
# After gpt_script, which says what to install if this is missing.
from megatron.training import arguments, checkpointing, global_vars

Result = TypeVar("Result")

# The planner chooses these or has no use for them. They are reset, so that a training command's
# flags can be passed as they are.
_PLANNED = {
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "expert_model_parallel_size": 1,
    "micro_batch_size": 1,
    "expert_tensor_parallel_size": None,
    "num_layer_list": None,
    "num_layers_per_virtual_pipeline_stage": None,
    "num_virtual_stages_per_pipeline_rank": None,
    "decoder_first_pipeline_num_layers": None,
    "decoder_last_pipeline_num_layers": None,
    "pipeline_model_parallel_layout": None,
    "global_batch_size": None,
    "recompute_granularity": None,
    "recompute_method": None,
    "recompute_num_layers": None,
    "load": None,
    "save": None,
    "pretrained_checkpoint": None,
    "sequence_parallel": False,
    "enable_high_availability": False,
    "distribute_saved_activations": False,
    "recompute_activations": False,
    **dict.fromkeys(BLENDS),  # no data is read, so none is tokenized
}
_USABLE = 0.85  # of the free memory, given fragmentation and uneven routing


@dataclass(frozen=True)
class _ModelFlags:
    """Megatron's arguments for the model, and what the sweep derives from them once."""

    given: argparse.Namespace  # not yet validated, as each layout validates a copy of its own
    validated: argparse.Namespace  # for the layout with no parallelism
    vocabulary: int
    is_padded: bool  # the flags fix the padded vocabulary, so no layout may pad it further


def write_profile(settings: ProfilerSettings, megatron_flags: list[str]) -> Path:
    """Measure the model that Megatron's flags describe, and return the path of its profile.

    Every rank must call this. The first one prints the progress and writes the file.
    """
    profile = measure_profile(settings, megatron_flags)
    if is_first_rank():
        profile.write(settings.folder)
    dist.barrier()
    return settings.folder / NAME


def measure_profile(settings: ProfilerSettings, megatron_flags: list[str]) -> Profile:
    """Measure as `write_profile` does, and only make sure that the folder can be written to."""
    schedule = settings.schedule()
    try:
        settings.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OptionError(f"Cannot write to {settings.folder}: {error.strerror}.") from None
    flags = _parsed(megatron_flags)
    if not dist.is_initialized():
        init_process_group()
    hardware = _hardware()
    model = _model(flags.validated, settings.label)
    points, optimizer = _sweep(flags, schedule, settings.warm_up, model, hardware)
    links = measure_links(hardware.ranks_per_node, settings.repeats[0])
    return Profile(model, hardware, optimizer, links, points)


def _parsed(flags: list[str]) -> _ModelFlags:
    with shadowing(sys, argv=["megatron-npu profile", *flags]):
        args = arguments.parse_args()
    with redirect_stdout(io.StringIO()):
        if args.use_checkpoint_args:
            checkpointing.load_args_from_checkpoint(args)
        PLANNER.enforce(args)
        for name, value in _PLANNED.items():
            if hasattr(args, name):
                setattr(args, name, value)
        validated = _validated(args)
        vocabulary = (
            validated.padded_vocab_size or validated.vocab_size or vocabulary_size(validated)
        )
    return _ModelFlags(args, validated, vocabulary, is_padded=args.padded_vocab_size is not None)


def _validated(args: argparse.Namespace, **changes: object) -> argparse.Namespace:
    """Validate a changed copy of `args`, since validation derives some sizes from the layout."""
    args = copy.copy(args)
    for name, value in changes.items():
        setattr(args, name, value)
    try:
        with redirect_stdout(io.StringIO()):
            return arguments.validate_args(args)
    except AssertionError as error:
        raise OptionError(f"Megatron refuses these flags: {error}") from None


def _hardware() -> Hardware:
    backend, ranks = backends.activate(), dist.get_world_size()
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    device = torch.cuda.get_device_name()
    release = compat.release()
    return Hardware(
        device, backend.name, backend.emulated, ranks, per_node, str(torch.__version__), release
    )


def _model(args: argparse.Namespace, name: str) -> Model:
    layers = ["moe" if is_moe else "dense" for is_moe in moe_layers(vars(args))]
    width = args.params_dtype.itemsize
    return Model(
        name=name,
        layers=layers,
        hidden_size=args.hidden_size,
        sequence_length=args.seq_length,
        experts=args.num_experts or 0,
        experts_per_token=args.moe_router_topk,
        dispatcher=args.moe_token_dispatcher_type,
        is_tied=not args.untie_embeddings_and_output_weights,
        weight_bytes=width,
        gradient_bytes=4 if args.accumulate_allreduce_grads_in_fp32 else width,
    )


def _layouts(flags: _ModelFlags, hardware: Hardware) -> Iterator[tuple[int, bool, int]]:
    """Yield each (tp, sp, ep) that these ranks can form, the most parallel first."""
    args = flags.validated
    groups = args.num_query_groups if args.group_query_attention else args.num_attention_heads
    # The tensor-parallel size must divide all of these.
    split = [hardware.ranks_per_node, groups, args.ffn_hidden_size]
    if args.moe_ffn_hidden_size:
        split.append(args.moe_ffn_hidden_size)
    if flags.is_padded:
        split.append(flags.vocabulary)
    for tp in _common_divisors(*split):
        if tp > 1 and args.num_experts and args.add_bias_linear:
            continue  # Megatron cannot split an expert's bias
        for ep in _common_divisors(args.num_experts or 1, hardware.ranks // tp):
            if tp > 1 and args.seq_length % tp == 0:
                yield tp, True, ep
            if tp == 1 or not args.num_experts:  # Megatron's experts need sequence parallelism
                yield tp, False, ep


def _common_divisors(*numbers: int) -> list[int]:
    greatest = math.gcd(*numbers)
    return [n for n in range(greatest, 0, -1) if greatest % n == 0]


def _sweep(
    flags: _ModelFlags,
    schedule: list[tuple[int, int]],
    warm_up: int,
    model: Model,
    hardware: Hardware,
) -> tuple[list[Point], Optimizer]:
    """Measure each layout at growing micro-batch sizes, and the optimizer where it first fits."""
    points: list[Point] = []
    optimizer = None
    _, optimizer_repeats = schedule[0]
    for tp, sp, ep in _layouts(flags, hardware):
        name = f"TP {tp}, SP, EP {ep}" if sp else f"TP {tp}, EP {ep}"
        with _model_parallel(tp, ep):
            sample = _if_it_fits(_build, flags, sorted(set(model.layers)), tp, sp, ep)
            for index, (size, repeats) in enumerate(schedule):
                is_hopeless = index > 0 and _would_not_fit(points[-1], size)
                measured = None
                if sample is not None and not is_hopeless:
                    measured = _if_it_fits(
                        sample.measure_blocks, size, model.sequence_length, warm_up, repeats
                    )
                if is_first_rank():
                    outcome = "out of memory" if measured is None else "measured"
                    print(f"{name}, micro-batch {size}: {outcome}", flush=True)
                if measured is None:
                    break
                blocks, resident = measured
                points.append(Point(tp, sp, ep, size, blocks, resident))
            if optimizer is None and sample is not None:
                optimizer = _if_it_fits(sample.measure_optimizer, warm_up, optimizer_repeats)
            del sample
    if not (points and optimizer):
        raise SetupError(
            "One layer with the embeddings and their optimizer fits in no layout of these ranks. "
            "Profile on more devices, or with a shorter --seq-length."
        )
    return points, optimizer


def _would_not_fit(smaller: Point, size: int) -> bool:
    """Predict from a smaller micro-batch whether this size runs out of memory.

    Trying is not safe: an expert's rank can run out alone, while the others wait for it.
    """
    needed = max(block.kept + block.extra for block in smaller.blocks.values())
    total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    free = total - torch.cuda.memory_allocated()
    return bool(largest([needed * size / smaller.micro_batch > _USABLE * free])[0])


@contextmanager
def _model_parallel(tp: int, ep: int) -> Iterator[None]:
    """Set up Megatron's process groups for one layout, and destroy them afterwards."""
    groups = dist.distributed_c10d._world.pg_map
    earlier = set(groups)
    parallel_state.initialize_model_parallel(tp, expert_model_parallel_size=ep)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()
        # Older releases leave them, and each holds a buffer of HCCL's.
        for group in [group for group in groups if group not in earlier]:
            dist.destroy_process_group(group)


def _build(flags: _ModelFlags, kinds: list[str], tp: int, sp: bool, ep: int) -> Sample:
    """Build the model with just one layer of each of `kinds`."""
    multiple = 1 if flags.is_padded else flags.validated.make_vocab_size_divisible_by * tp
    has_experts = bool(flags.validated.num_experts)
    args = _validated(
        flags.given,
        tensor_model_parallel_size=tp,
        sequence_parallel=sp,
        expert_model_parallel_size=ep,
        num_layers=len(kinds),
        moe_layer_freq=[int(kind == "moe") for kind in kinds] if has_experts else 1,
        no_rope_freq=None,  # a pattern over all the layers
        padded_vocab_size=math.ceil(flags.vocabulary / multiple) * multiple,
    )
    with shadowing(global_vars, _GLOBAL_ARGS=args):
        gpt = build_model()
    for parameter in gpt.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    return Sample(gpt, kinds, args.accumulate_allreduce_grads_in_fp32)


def _if_it_fits(measure: Callable[..., Result], *args: object) -> Result | None:
    """Return `measure(*args)`, or None on every rank if any of them runs out of memory."""
    gc.collect()
    torch.cuda.empty_cache()
    try:
        result = measure(*args)
    except RuntimeError as error:  # the CPU allocator's has no class of its own
        if "out of memory" not in str(error) and "can't allocate memory" not in str(error):
            raise
        result = None
    torch.cuda.empty_cache()
    return None if largest([result is None])[0] else result
