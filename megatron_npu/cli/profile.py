"""Measure a model's layers and this cluster's links, for `plan`. Takes Megatron's model flags."""

import argparse
from pathlib import Path

from megatron_npu import exec_adaptation
from megatron_npu.cli.values import positive, whole
from megatron_npu.log import is_first_rank
from megatron_npu.planner.profiler.settings import ProfilerSettings

TAKES_MEGATRONS_FLAGS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    add = parser.add_argument
    add("--prof-path", type=Path, required=True, metavar="DIR", help="the folder for the profile")
    add(
        "--prof-model-name",
        default="model",
        metavar="NAME",
        help="the model's name, as a label in the profile",
    )
    add(
        "--prof-model-size",
        default="all",
        metavar="SIZE",
        help="the model's size, such as 8b, as a label in the profile",
    )
    add(
        "--prof-warmup-times",
        type=whole,
        default=20,
        metavar="N",
        help="untimed passes before each measurement (default: 20)",
    )
    add(
        "--prof-repeat-times",
        type=positive,
        nargs="+",
        default=[50],
        metavar="N",
        help="timed passes: one number for each micro-batch size, of which the last also holds for "
        "any further sizes (default: 50)",
    )
    add(
        "--prof-mbs-list",
        type=positive,
        nargs="+",
        default=[1, 2, 4, 8],
        metavar="N",
        help="the micro-batch sizes to measure (default: 1 2 4 8)",
    )
    add(
        "--prof-mbs-limit",
        type=positive,
        metavar="N",
        help="measure only micro-batch sizes below this",
    )


def run(args: argparse.Namespace) -> int:
    settings = ProfilerSettings(
        folder=args.prof_path,
        model_name=args.prof_model_name,
        model_size=args.prof_model_size,
        warm_up=args.prof_warmup_times,
        repeats=args.prof_repeat_times,
        micro_batch_sizes=args.prof_mbs_list,
        micro_batch_limit=args.prof_mbs_limit,
    )
    exec_adaptation()
    from megatron_npu.planner.profiler.sweep import write_profile

    path = write_profile(settings, args.megatron_flags)
    if is_first_rank():
        print(f"Wrote {path}. Next: megatron-npu plan {settings.folder} ...")
    return 0
