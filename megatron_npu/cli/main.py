"""Parse the command line and report our errors. Subcommands import torch only as they run."""

import argparse
import os
import sys
from collections.abc import Sequence

from megatron_npu.cli import (
    compare,
    convert,
    demo,
    doctor,
    emulate,
    generate,
    patches,
    plan,
    preprocess,
    profile,
)
from megatron_npu.errors import MegatronNpuError

COMMANDS = {
    "demo": demo,
    "doctor": doctor,
    "compare": compare,
    "preprocess": preprocess,
    "convert": convert,
    "generate": generate,
    "profile": profile,
    "plan": plan,
    "patches": patches,
    "emulate": emulate,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="megatron-npu", description="Train unmodified Megatron on Ascend NPUs."
    )
    subparsers = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        module.add_arguments(
            subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    args, unknown = parser.parse_known_args(argv)
    args.megatron_flags = unknown
    if args.megatron_flags and not hasattr(COMMANDS[args.subcommand], "TAKES_MEGATRONS_FLAGS"):
        parser.error(f"unrecognized arguments: {' '.join(args.megatron_flags)}")
    try:
        return COMMANDS[args.subcommand].run(args)
    except MegatronNpuError as error:
        print(f"megatron-npu: {error}", file=sys.stderr)
        return getattr(COMMANDS[args.subcommand], "BAD_INPUT", 1)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
