"""Find the fastest parallel layouts that fit, from a profile. Needs no device."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

from megatron_npu.cli.values import flag_type, memory_size, positive, whole
from megatron_npu.errors import OptionError
from megatron_npu.figures import check_plot_path, save_figure
from megatron_npu.settings.options import parsers

_LIMITS = {"devices": 1 << 20, "global_batch_size": 1 << 20}
_SIZES = {
    "tp": "--tensor-model-parallel-size",
    "pp": "--pipeline-model-parallel-size",
    "ep": "--expert-model-parallel-size",
    "micro_batch": "--micro-batch-size",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("profile", type=Path, metavar="DIR", help="the profiler's --prof-path")
    add("--devices", type=positive, required=True)
    add("--memory", type=memory_size, required=True, metavar="SIZE", help="of a device, as 64GiB")
    add("--global-batch-size", type=positive, required=True)
    add("--devices-per-node", type=positive, help="default: as many as the profiler had")
    for link, where in (("intra", "within"), ("inter", "between")):
        add(
            f"--{link}-node-bandwidth",
            dest=where,
            type=flag_type(parsers.positive_number),
            metavar="GB/S",
            help=f"what a device sends {where} nodes, in the place of the measurement",
        )
    add("--top", type=positive, default=5, help="the plans to show (default: 5)")
    add("--json", action="store_true", help="print a list of objects with flags and step_seconds")
    add("--plot", type=Path, metavar="FILE.png", help="draw the best plan's timeline and memory")

    add = parser.add_argument_group(
        "to hold a choice fixed, or with --exactly to cost one layout"
    ).add_argument
    add("--exactly", action="store_true", help="what is not given has Megatron's default")
    for name, flag in _SIZES.items():
        add(flag, dest=name, type=positive, metavar="N")
    add(
        "--expert-tensor-parallel-size", type=positive, metavar="N", help="that of the other layers"
    )
    add("--sequence-parallel", dest="sp", action=argparse.BooleanOptionalAction)
    add(
        "--use-distributed-optimizer",
        dest="distributed_optimizer",
        action=argparse.BooleanOptionalAction,
    )
    add("--num-layer-list", type=flag_type(parsers.layer_counts), metavar="A,B,...")
    add("--num-layers-per-virtual-pipeline-stage", dest="per_chunk", type=positive, metavar="N")
    add("--recompute-granularity", choices=("full",))
    add("--recompute-method", choices=("uniform", "block"))
    add(
        "--recompute-num-layers",
        type=whole,
        metavar="N",
        help="of each stage, with block; 0 for none",
    )


def _given(args: argparse.Namespace, layers: int) -> dict[str, Any]:
    given = {name: vars(args)[name] for name in (*_SIZES, "sp", "distributed_optimizer")}
    if args.expert_tensor_parallel_size not in (None, args.tp):
        raise OptionError("Experts are modelled at the --tensor-model-parallel-size only.")
    if counts := args.num_layer_list:
        if sum(counts) != layers or args.pp not in (None, len(counts)) or args.per_chunk:
            raise OptionError(f"--num-layer-list must share {layers} layers among plain stages.")
        given["pp"] = len(counts)
    if args.per_chunk:
        given["chunks"], rest = divmod(layers, (args.pp or layers + 1) * args.per_chunk)
        if rest:
            raise OptionError(
                f"Virtual stages need a pipeline size that, times theirs, divides {layers}."
            )
    given["recomputed"] = args.recompute_num_layers
    if args.recompute_method == "uniform" or (
        args.recompute_granularity and not args.recompute_method
    ):
        if args.recompute_num_layers not in (None, 1):
            raise OptionError("Uniform recomputation is modelled for --recompute-num-layers 1.")
        given["recomputed"] = layers
    defaults = dict.fromkeys((*_SIZES, "chunks"), 1) | {
        "sp": False,
        "distributed_optimizer": False,
        "recomputed": 0,
    }
    return (defaults if args.exactly else {}) | {k: v for k, v in given.items() if v is not None}


def run(args: argparse.Namespace) -> int:
    from megatron_npu.planner.network import Network
    from megatron_npu.planner.plot import figure_of
    from megatron_npu.planner.profile import read_profile
    from megatron_npu.planner.search import Job, best_plans

    for name, most in _LIMITS.items():
        if vars(args)[name] > most:
            raise OptionError(f"--{name.replace('_', '-')} is at most {most}.")
    if args.plot:
        check_plot_path(args.plot)
    profile = read_profile(args.profile)
    layers = len(profile.model.layers)
    stated = {kind: vars(args)[kind] * 1e9 for kind in ("within", "between") if vars(args)[kind]}
    network = Network(
        profile.links,
        stated,
        args.devices_per_node or profile.hardware.ranks_per_node,
        args.devices,
    )
    job = Job(
        args.devices, args.memory, args.global_batch_size, _given(args, layers), args.num_layer_list
    )
    if (
        args.exactly
        and not job.layers
        and layers % (stages := job.given["pp"]) == 0
        and job.given["chunks"] == 1
    ):
        job = dataclasses.replace(job, layers=[layers // stages] * stages)
    plans = best_plans(profile, network, job, args.top)
    if profile.hardware.emulated:
        print(
            "megatron-npu: this profile is the emulator's. Its memory counts, its times do not.",
            file=sys.stderr,
        )
    print(json.dumps([*map(_as_json, plans)], indent=2) if args.json else _as_text(plans, profile))
    if args.plot:
        save_figure(figure_of(plans[0], args.memory), args.plot)
    return 0


def _as_json(plan: Any) -> dict[str, Any]:
    return {
        "flags": " ".join(plan.flags),
        "step_seconds": plan.step_seconds,
        "memory_bytes": plan.memory,
        "layers": plan.layers,
        "layout": dataclasses.asdict(plan.layout),
        "basis": plan.basis,
    }


def _as_text(plans: list[Any], profile: Any) -> str:
    from megatron_npu.planner.search import size_text

    hardware = profile.hardware
    lines = [f"{profile.model.name}, profiled on {hardware.ranks} x {hardware.device}"]
    for number, plan in enumerate(plans, 1):
        layout = plan.layout
        lines += [
            f"\n{number}. {plan.step_seconds:.4g} s a step: TP {layout.tp}, PP {layout.pp}, "
            f"DP {layout.dp}, EP {layout.ep}, {layout.micro_batches} micro-batches",
            f"   {' '.join(plan.flags)}",
            f"   memory per stage: {', '.join(map(size_text, plan.memory))}",
            f"   {'; '.join(f'{what}: {how}' for what, how in plan.basis.items())}",
        ]
    return "\n".join(lines)
