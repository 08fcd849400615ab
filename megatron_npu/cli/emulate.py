"""Run a command on the real torch_npu, over host memory in the place of an NPU."""

import argparse
import os
import sys

from megatron_npu.emulator.environment import emulator_environment
from megatron_npu.errors import OptionError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise OptionError("Name a command: megatron-npu emulate -- python train.py")
    environment = emulator_environment()
    print(
        "megatron-npu: emulating Ascend NPUs on host memory. This is not an NPU: neither its "
        "speed nor its rounding is one's.",
        file=sys.stderr,
        flush=True,
    )
    sys.stdout.flush()  # exec drops what is still buffered
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise OptionError(f"Cannot run {command[0]}: {error.strerror}.") from None
