"""Parse the command line, run a subcommand, and print our errors without a traceback."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from megatron_npu.cli import (
    compare,
    convert,
    demo,
    doctor,
    emulate,
    evaluate,
    generate,
    host,
    patches,
    plan,
    preprocess,
    profile,
    rehearse,
)
from megatron_npu.errors import MegatronNpuError

COMMANDS = {
    "demo": demo,
    "doctor": doctor,
    "compare": compare,
    "preprocess": preprocess,
    "convert": convert,
    "generate": generate,
    "evaluate": evaluate,
    "rehearse": rehearse,
    "profile": profile,
    "plan": plan,
    "patches": patches,
    "host": host,
    "emulate": emulate,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return the process's exit status."""
    parser = argparse.ArgumentParser(
        prog="megatron-npu", description="Train unmodified Megatron on Ascend NPUs."
    )
    subparsers = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        module.add_arguments(
            subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    args, unknown = parser.parse_known_args(argv)
    args.argv = list(sys.argv[1:] if argv is None else argv)
    command = COMMANDS[args.subcommand]
    if getattr(command, "TAKES_MEGATRONS_FLAGS", False):
        args.megatron_flags = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        return command.run(args)
    except MegatronNpuError as error:
        print(f"megatron-npu: {error}", file=sys.stderr)
        return getattr(command, "BAD_INPUT", 1)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
