"""Find the fastest parallel layouts that fit, from a profile. Needs no device."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_npu.cli.values import flag_type, memory_size, positive, whole
from megatron_npu.figures import check_plot_path, save_figure
from megatron_npu.log import size_text
from megatron_npu.settings.options import parsers
from megatron_npu.settings.options.hccl_groups import buffer_sizes

if TYPE_CHECKING:
    from megatron_npu.planner.cost import Plan
    from megatron_npu.planner.profile import Profile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("profile", type=Path, metavar="DIR", help="the --prof-path of `profile` or of `rehearse`")
    add("--devices", type=positive, required=True, metavar="N", help="the job's number of devices")
    add(
        "--memory",
        type=memory_size,
        required=True,
        metavar="SIZE",
        help="the memory that tensors and HCCL's buffers may take on each device, such as 60GiB",
    )
    add("--global-batch-size", type=positive, required=True, metavar="N", help="samples in a step")
    add(
        "--devices-per-node",
        type=positive,
        metavar="N",
        help="the devices in each node (default: as many as the profiler had)",
    )
    for link, where in (("intra", "within"), ("inter", "between")):
        add(
            f"--{link}-node-bandwidth",
            type=flag_type(parsers.positive_number),
            metavar="GB/S",
            help=f"the bandwidth of a device {where} nodes (default: the measured one)",
        )
    add(
        "--hccl-buffer-size",
        type=whole,
        default=200,
        metavar="MB",
        help="the job's HCCL_BUFFSIZE, or 0 to leave HCCL's buffers out (default: 200)",
    )
    add(
        "--hccl-group-buffer",
        type=flag_type(buffer_sizes),
        default={},
        metavar="GROUP:MB;...",
        help="the job's own sizes for single groups, as its flag of this name gives them",
    )
    add("--top", type=positive, default=5, help="the number of plans to show (default: 5)")
    add(
        "--json",
        action="store_true",
        help="print a JSON list, with each plan's flags, step_seconds and memory_bytes",
    )
    add("--plot", type=Path, metavar="FILE.png", help="draw the best plan's timeline and memory")
    _add_choices(parser)


def _add_choices(parser: argparse.ArgumentParser) -> None:
    """Add --exactly, and a flag for each field of the planner's `Choices`."""
    group = parser.add_argument_group(
        "fixed choices", "These are Megatron's flags. The search keeps to any that you give."
    )
    add = group.add_argument
    add(
        "--exactly",
        action="store_true",
        help="estimate one layout without a search, with Megatron's defaults for what is not given",
    )
    for name, what in (
        ("tensor-model-parallel-size", "the number of tensor-parallel ranks"),
        ("pipeline-model-parallel-size", "the number of pipeline stages"),
        ("expert-model-parallel-size", "the number of expert-parallel ranks"),
        ("expert-tensor-parallel-size", "must equal --tensor-model-parallel-size"),
        ("micro-batch-size", "samples in a micro-batch"),
        ("num-layers-per-virtual-pipeline-stage", "layers in each interleaved stage"),
    ):
        add(f"--{name}", type=positive, metavar="N", help=what)
    switch = argparse.BooleanOptionalAction
    add("--sequence-parallel", action=switch, help="split the norms' activations over the TP ranks")
    add("--use-distributed-optimizer", action=switch, help="shard the optimizer's state")
    add(
        "--num-layer-list",
        type=flag_type(parsers.layer_counts),
        metavar="A,B,...",
        help="the number of layers of each pipeline stage",
    )
    add("--recompute-granularity", choices=("full",), help="recompute whole layers in backward")
    add(
        "--recompute-method",
        choices=("uniform", "block"),
        help="recompute all layers (uniform), or the first few of each stage (block); "
        "without --recompute-num-layers the search chooses how many, from none to all",
    )
    add(
        "--recompute-num-layers",
        type=whole,
        metavar="N",
        help="with --recompute-method block, the layers to recompute in each stage; 0 for none",
    )


def run(args: argparse.Namespace) -> int:
    from megatron_npu.planner.buffers import Buffers
    from megatron_npu.planner.plot import figure_of
    from megatron_npu.planner.profile import read_profile
    from megatron_npu.planner.request import Choices, Request, find_plans

    choices = {field.name: getattr(args, field.name) for field in dataclasses.fields(Choices)}
    request = Request(
        devices=args.devices,
        memory=args.memory,
        global_batch_size=args.global_batch_size,
        devices_per_node=args.devices_per_node,
        intra_node_bandwidth=args.intra_node_bandwidth,
        inter_node_bandwidth=args.inter_node_bandwidth,
        choices=Choices(**choices),
        exactly=args.exactly,
        buffers=Buffers(args.hccl_buffer_size, args.hccl_group_buffer),
    )
    if args.plot:
        check_plot_path(args.plot)
    profile = read_profile(args.profile)
    plans = find_plans(profile, request, args.top)
    if profile.hardware.rehearsed:
        print(
            "megatron-npu: this profile is a rehearsal's, so times are modelled.", file=sys.stderr
        )
    elif profile.hardware.emulated:
        print(
            "megatron-npu: this profile is the emulator's. Its memory counts, its times do not.",
            file=sys.stderr,
        )
    if args.json:
        print(json.dumps([_as_json(plan) for plan in plans], indent=2))
    else:
        print(_as_text(plans, profile))
    if args.plot:
        save_figure(figure_of(plans[0], args.memory - plans[0].hccl_bytes), args.plot)
    return 0


def _as_json(plan: "Plan") -> dict[str, Any]:
    return {
        "flags": " ".join(plan.flags),
        "step_seconds": plan.step_seconds,
        "memory_bytes": plan.memory,
        "hccl_bytes": plan.hccl_bytes,
        "layers": plan.layers,
        "layout": dataclasses.asdict(plan.layout),
        "basis": plan.basis,
    }


def _as_text(plans: list["Plan"], profile: "Profile") -> str:
    hardware = profile.hardware
    how = "rehearsed" if hardware.rehearsed else "profiled"
    lines = [f"{profile.model.name}, {how} on {hardware.ranks} x {hardware.device}"]
    for number, plan in enumerate(plans, 1):
        layout = plan.layout
        buffers = f", and {size_text(plan.hccl_bytes)} for HCCL" if plan.hccl_bytes else ""
        lines += [
            f"\n{number}. {plan.step_seconds:.4g} s a step: TP {layout.tp}, PP {layout.pp}, "
            f"DP {layout.dp}, EP {layout.ep}, {layout.micro_batches} micro-batches",
            f"   {' '.join(plan.flags)}",
            f"   memory per stage: {', '.join(map(size_text, plan.memory))}{buffers}",
            f"   {'; '.join(f'{what}: {how}' for what, how in plan.basis.items())}",
        ]
    return "\n".join(lines)
