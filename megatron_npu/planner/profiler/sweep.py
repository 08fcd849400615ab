"""Measure the blocks under each layout that these ranks can form, as far as memory lasts."""

import argparse
import copy
import gc
import importlib
import io
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.package_info import __version__ as release

from megatron_npu import backends
from megatron_npu.backends.groups import init_process_group
from megatron_npu.data.megatron_tokenizer import vocabulary_size
from megatron_npu.data.raw_corpus import BLENDS
from megatron_npu.errors import OptionError, SetupError, UnsupportedError
from megatron_npu.features.gpt_script import arguments, build_model, global_vars
from megatron_npu.log import is_first_rank
from megatron_npu.patching import shadowing
from megatron_npu.planner.profile import NAME, Hardware, Model, Optimizer, Point, Profile
from megatron_npu.planner.profiler.blocks import Sample
from megatron_npu.planner.profiler.links import measure_links
from megatron_npu.planner.profiler.meters import largest

# The planner chooses these, so a launch line may be passed as it is.
_PLANNED = {
    **{f"{kind}_model_parallel_size": 1 for kind in ("tensor", "pipeline", "expert")},
    **dict.fromkeys(
        """expert_tensor_parallel_size num_layer_list num_layers_per_virtual_pipeline_stage
        num_virtual_stages_per_pipeline_rank decoder_first_pipeline_num_layers global_batch_size
        decoder_last_pipeline_num_layers pipeline_model_parallel_layout recompute_granularity
        recompute_method recompute_num_layers load save pretrained_checkpoint""".split()  # noqa: SIM905
    ),
    **dict.fromkeys(("sequence_parallel", "enable_high_availability"), False),
    **dict.fromkeys(("distribute_saved_activations", "recompute_activations"), False),
    "micro_batch_size": 1,
    **dict.fromkeys(BLENDS),  # no data is read, so none is tokenized
}
_NOT_MODELLED = (
    "mtp_num_layers lora_target_modules use_legacy_models use_torch_fsdp2 use_fsdp1 spec"
)
_USABLE = 0.85  # of the free memory, given fragmentation and uneven routing


def profile(settings: argparse.Namespace, flags: list[str]) -> None:
    sizes = sorted(
        n for n in {*settings.prof_mbs_list} if n < (settings.prof_mbs_limit or math.inf)
    )
    if not sizes:
        raise OptionError("--prof-mbs-limit leaves no size of --prof-mbs-list. Raise it.")
    try:
        settings.prof_path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OptionError(f"Cannot write to {settings.prof_path}: {error.strerror}.") from None
    args = _parsed(flags)
    if not dist.is_initialized():
        init_process_group()
    hardware, model = _hardware(), _model(args, settings)
    points, optimizer = _sweep(args, settings, sizes, model, hardware)
    links = measure_links(hardware.ranks_per_node, settings.prof_repeat_times[0])
    if is_first_rank():
        Profile(model, hardware, optimizer, links, points).write(settings.prof_path)
        print(
            f"Wrote {settings.prof_path / NAME}. Next: megatron-npu plan {settings.prof_path} ..."
        )
    dist.barrier()


def _parsed(flags: list[str]) -> Any:
    with shadowing(sys, argv=["megatron-npu profile", *flags]):
        args = arguments.parse_args()
    with redirect_stdout(io.StringIO()):
        if args.use_checkpoint_args:
            importlib.import_module("megatron.training.checkpointing").load_args_from_checkpoint(
                args
            )
        found = [name for name in _NOT_MODELLED.split() if getattr(args, name, None)]
        found += ["context_parallel_size"] * (args.context_parallel_size > 1)
        if found := found + [f"the optimizer {args.optimizer}"] * (args.optimizer != "adam"):
            raise UnsupportedError(
                f"The planner does not model {', '.join(found)}. Leave that out."
            )
        vars(args).update({name: value for name, value in _PLANNED.items() if hasattr(args, name)})
        args.is_padded = args.padded_vocab_size is not None
        given, args = args, _validated(args)
        args.given = given
        args.vocabulary = args.padded_vocab_size or args.vocab_size or vocabulary_size(args)
    return args


def _validated(args: Any, **changes: Any) -> Any:
    """A copy, since validation derives some sizes from the layout."""
    args = copy.copy(args)
    vars(args).update(changes)
    try:
        with redirect_stdout(io.StringIO()):
            return arguments.validate_args(args)
    except AssertionError as error:
        raise OptionError(f"Megatron refuses these flags: {error}") from None


def _hardware() -> Hardware:
    backend, ranks = backends.activate(), dist.get_world_size()
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    device = torch.cuda.get_device_name()
    return Hardware(
        device, backend.name, backend.emulated, ranks, per_node, str(torch.__version__), release
    )


def _model(args: Any, settings: argparse.Namespace) -> Model:
    pattern = args.moe_layer_freq
    if isinstance(pattern, int):
        pattern = [index % pattern == 0 for index in range(args.num_layers)]
    layers = ["moe" if args.num_experts and is_sparse else "dense" for is_sparse in pattern]
    size, width = settings.prof_model_size, args.params_dtype.itemsize
    return Model(
        name=settings.prof_model_name + ("" if size == "all" else f" {size}"),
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


def _layouts(args: Any, hardware: Hardware) -> Iterator[tuple[int, bool, int]]:
    """As (tp, sp, ep)."""
    groups = args.num_query_groups if args.group_query_attention else args.num_attention_heads
    split = [hardware.ranks_per_node, groups, args.ffn_hidden_size, args.moe_ffn_hidden_size or 0]
    common = math.gcd(*split, args.vocabulary if args.is_padded else 0)
    for tp in (n for n in range(common, 0, -1) if common % n == 0):
        experts = math.gcd(args.num_experts or 1, hardware.ranks // tp)
        for ep in (n for n in range(experts, 0, -1) if experts % n == 0):
            if tp > 1 and args.num_experts and args.add_bias_linear:
                continue  # Megatron cannot split an expert's bias
            if tp > 1 and args.seq_length % tp == 0:
                yield tp, True, ep
            if tp == 1 or not args.num_experts:  # Megatron's experts need sequence parallelism
                yield tp, False, ep


def _sweep(
    args: Any, settings: argparse.Namespace, sizes: list[int], model: Model, hardware: Hardware
) -> tuple[list[Point], Optimizer]:
    points: list[Point] = []
    optimizer, warm_up = None, settings.prof_warmup_times
    times = settings.prof_repeat_times
    for tp, sp, ep in _layouts(args, hardware):
        with _model_parallel(tp, ep):
            sample = _if_it_fits(_build, args, sorted({*model.layers}), tp, sp, ep)
            for index, size in enumerate(sizes):
                how = size, args.seq_length, warm_up, times[min(index, len(times) - 1)]
                is_hopeless = index > 0 and _would_not_fit(points[-1], size)
                measured = sample and not is_hopeless and _if_it_fits(sample.measure_blocks, *how)
                if is_first_rank():
                    outcome = "measured" if measured else "out of memory"
                    print(
                        f"TP {tp}{', SP' * sp}, EP {ep}, micro-batch {size}: {outcome}", flush=True
                    )
                if not measured:
                    break
                points.append(Point(tp, sp, ep, size, *measured))
            optimizer = optimizer or (
                sample and _if_it_fits(sample.measure_optimizer, warm_up, times[0])
            )
            del sample
    if not (points and optimizer):
        raise SetupError(
            "One layer with the embeddings and their optimizer fits in no layout of these ranks. "
            "Profile on more devices, or with a shorter --seq-length."
        )
    return points, optimizer


def _would_not_fit(smaller: Point, size: int) -> bool:
    """Better not to try: an expert's rank can run out alone, while the others wait for it."""
    needed = max(block.kept + block.extra for block in smaller.blocks.values())
    total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    free = total - torch.cuda.memory_allocated()
    return bool(largest([needed * size / smaller.micro_batch > _USABLE * free])[0])


@contextmanager
def _model_parallel(tp: int, ep: int) -> Iterator[None]:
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


def _build(args: Any, kinds: list[str], tp: int, sp: bool, ep: int) -> Sample:
    multiple = 1 if args.is_padded else args.make_vocab_size_divisible_by * tp
    args = _validated(
        args.given,
        tensor_model_parallel_size=tp,
        sequence_parallel=sp,
        expert_model_parallel_size=ep,
        num_layers=len(kinds),
        moe_layer_freq=[int(kind == "moe") for kind in kinds] if args.num_experts else 1,
        no_rope_freq=None,  # a pattern over all the layers
        padded_vocab_size=math.ceil(args.vocabulary / multiple) * multiple,
    )
    with shadowing(global_vars, _GLOBAL_ARGS=args):
        gpt = build_model()
    for parameter in gpt.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    return Sample(gpt, kinds, args.accumulate_allreduce_grads_in_fp32)


def _if_it_fits(measure: Callable[..., Any], *args: Any) -> Any:
    """None if a rank runs out of memory."""
    gc.collect()
    torch.cuda.empty_cache()
    try:
        result = measure(*args)
    except RuntimeError as error:  # torch_npu's has no class of its own before 2.6
        if "out of memory" not in str(error) and "can't allocate memory" not in str(error):
            raise
        result = None
    torch.cuda.empty_cache()
    return None if largest([result is None])[0] else result
