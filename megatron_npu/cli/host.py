"""Run ms-swift or verl unedited, with megatron_npu in the place of MindSpeed."""

import argparse

from megatron_npu.cli.values import after_dashes
from megatron_npu.emulator.launch import replace_process
from megatron_npu.errors import OptionError
from megatron_npu.hosts import host_environment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="the command to run"
    )


def run(args: argparse.Namespace) -> int:
    command = after_dashes(args.command)
    if not command:
        raise OptionError("Name a command: megatron-npu host -- megatron sft ARGS")
    replace_process(command, host_environment())
