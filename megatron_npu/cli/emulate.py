"""Run a command on emulated NPUs: the real torch_npu package, computing in host memory."""

import argparse
import re
import sys

from megatron_npu.cli.values import after_dashes, memory_size
from megatron_npu.emulator.environment import CANN_VERSIONS, emulator_environment
from megatron_npu.emulator.launch import replace_process, run_for_races
from megatron_npu.errors import OptionError


def rank_and_count(text: str) -> str:
    if not re.fullmatch(r"(0|[1-9]\d*):[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"give a rank and a count, such as 1:200, not {text!r}")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--memory",
        type=memory_size,
        default="64GiB",
        metavar="SIZE",
        help="the memory of each device, such as 2GiB or 500MB (default: 64GiB)",
    )
    parser.add_argument(
        "--report",
        action="store_true",
        help="have each process print its device operations, host syncs and peak memory at exit",
    )
    parser.add_argument(
        "--races",
        action="store_true",
        help="report memory accesses that nothing orders, and ranks that would hang; the exit "
        "status is then not 0",
    )
    parser.add_argument(
        "--cann",
        choices=tuple(CANN_VERSIONS),
        default="9",
        help="the major version of CANN that torch_npu is told of (default: 9)",
    )
    parser.add_argument(
        "--memory-error",
        type=rank_and_count,
        metavar="RANK:N",
        help="inject an uncorrectable memory error at that rank's Nth collective",
    )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="the command to run"
    )


def run(args: argparse.Namespace) -> int:
    command = after_dashes(args.command)
    if not command:
        raise OptionError("Name a command: megatron-npu emulate -- python train.py")
    environment = emulator_environment(args.memory, args.report, args.memory_error, args.cann)
    print(
        "megatron-npu: emulating Ascend NPUs on host memory. This is not an NPU: real hardware "
        "differs in speed and in rounding.",
        file=sys.stderr,
        flush=True,
    )
    if not args.races:
        replace_process(command, environment)
    status, findings = run_for_races(command, environment)
    if findings:  # again, since they are lost among the command's own output
        print(f"\nmegatron-npu: races and hangs found: {len(findings)}", file=sys.stderr)
        print(*findings, sep="\n", file=sys.stderr)
        return status or 1
    verdict = "no race or hang was found."
    if status:
        verdict = f"the command has failed with status {status}. See its own error above."
    print(f"megatron-npu: {verdict}", file=sys.stderr)
    return status
