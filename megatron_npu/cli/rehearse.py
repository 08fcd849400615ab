"""Say whether a full-size job fits and model its speed, from its flags alone. Needs no device."""

import argparse
import dataclasses
import json
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_npu import exec_adaptation
from megatron_npu.backends.chips import ALIASES, CHIPS, Chip, chip_of
from megatron_npu.cli.values import after_dashes, flag_type, memory_size, positive
from megatron_npu.emulator.environment import emulator_environment, is_plain_emulator
from megatron_npu.emulator.launch import replace_process
from megatron_npu.log import size_text
from megatron_npu.rehearsal.request import HOST_MEMORY, Request
from megatron_npu.settings.options import parsers

if TYPE_CHECKING:
    from megatron_npu.rehearsal.report import Finding, Report

DOES_NOT_FIT, BAD_INPUT = 1, 2
_GIB = 2**30


def known_chip(text: str) -> Chip:
    name = text.upper()
    chip = CHIPS.get(ALIASES.get(name, name)) or chip_of(text)
    if chip is None:
        raise argparse.ArgumentTypeError(f"give A2, A3, {', '.join(CHIPS)}, not {text!r}")
    return chip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, number = parser.add_argument, flag_type(parsers.positive_number)
    add("--devices", type=positive, required=True, metavar="N", help="the job's number of devices")
    add(
        "--chip",
        type=known_chip,
        default="A2",
        metavar="NAME",
        help=f"one of {', '.join(CHIPS)}; A2 is {ALIASES['A2']} and A3 is {ALIASES['A3']} "
        "(default: A2)",
    )
    add(
        "--memory",
        type=memory_size,
        metavar="SIZE",
        help="the memory that tensors and HCCL's buffers may take on each device (default: 61GiB, "
        "which PyTorch sees of 64)",
    )
    add(
        "--devices-per-node",
        type=positive,
        metavar="N",
        help="the devices in each node (default: 8 for A2, and 16 for A3)",
    )
    for link, where in (("intra", "within"), ("inter", "between")):
        add(
            f"--{link}-node-bandwidth",
            type=number,
            metavar="GB/S",
            help=f"the bandwidth of a device {where} nodes (default: the chip's)",
        )
    add(
        "--routing-skew",
        type=number,
        default=1.0,
        metavar="FACTOR",
        help="how many times its even share of tokens the busiest expert rank gets (default: 1)",
    )
    add(
        "--document-length",
        type=positive,
        metavar="N",
        help="the tokens of each packed document (default: a quarter of --seq-length)",
    )
    add(
        "--host-memory",
        type=memory_size,
        default=HOST_MEMORY,
        metavar="SIZE",
        help="stop if the rehearsal holds more of this machine's memory (default: 6GiB)",
    )
    add("--json", action="store_true", help="print the report as a JSON object")
    add("--trace", type=Path, metavar="FILE", help="write the modelled timeline, for Perfetto")
    add("--prof-path", type=Path, metavar="DIR", help="write a profile for `megatron-npu plan`")
    add("flags", nargs=argparse.REMAINDER, metavar="-- FLAGS", help="the job's flags for Megatron")


def run(args: argparse.Namespace) -> int:
    request = Request(
        flags=tuple(after_dashes(args.flags)),
        devices=args.devices,
        chip=_chip_of_the_cluster(args),
        routing_skew=args.routing_skew,
        document_length=args.document_length,
        host_memory=args.host_memory,
        trace=args.trace,
        profile=args.prof_path,
    )
    if not is_plain_emulator():  # whose libraries a process must find as it starts
        command = [sys.executable, "-m", "megatron_npu", *args.argv]
        replace_process(command, emulator_environment(request.chip.memory, report=False))
    with warnings.catch_warnings(record=True):  # Megatron's, about packages that no step needs
        exec_adaptation()
        from megatron_npu.rehearsal.rehearsal import rehearse

    report = rehearse(request)
    print(json.dumps(dataclasses.asdict(report), indent=2) if args.json else _as_text(report))
    return 0 if report.fits else DOES_NOT_FIT


def _chip_of_the_cluster(args: argparse.Namespace) -> Chip:
    chip, links = args.chip, args.chip.links
    links = dataclasses.replace(
        links,
        devices_per_node=args.devices_per_node or links.devices_per_node,
        within=1e9 * args.intra_node_bandwidth if args.intra_node_bandwidth else links.within,
        between=1e9 * args.inter_node_bandwidth if args.inter_node_bandwidth else links.between,
    )
    return dataclasses.replace(chip, memory=args.memory or chip.memory, links=links)


def _as_text(report: "Report") -> str:
    sections = (_verdict(report), _memory(report), _time(report), _limits(report), report.notes)
    return "\n\n".join("\n".join(lines) for lines in sections)


def _verdict(report: "Report") -> Iterator[str]:
    number, fullest = max(enumerate(report.stages), key=lambda pair: pair[1].needed_bytes)
    cluster = f"{report.devices} x {report.chip} with {size_text(report.memory_bytes)} each"
    needs = f"Stage {number} needs {size_text(fullest.needed_bytes)}"
    if report.fits:
        yield f"The job fits on {cluster}. {needs}."
        return
    yield f"The job does not fit on {cluster}. {needs}, {size_text(report.excess_bytes)} too much."
    yield from (f"  {remedy}." for remedy in report.advice)


def _memory(report: "Report") -> Iterator[str]:
    columns = {
        "at rest": "resting_bytes",
        "first peak": "first_peak_bytes",
        "later peak": "peak_bytes",
        "= weights": "weight_bytes",
        "+ gradients": "gradient_bytes",
        "+ optimizer": "optimizer_bytes",
        "+ activations": "activation_bytes",
        "HCCL": "hccl_bytes",
        "pinned host": "pinned_host_bytes",
    }
    yield "Memory in GiB. HCCL's buffers come on top of the peak."
    yield "stage   rank" + "".join(f"  {title:>6}" for title in columns)
    for number, stage in enumerate(report.stages):
        sizes = {title: getattr(stage, name) / _GIB for title, name in columns.items()}
        cells = (f"{size:{max(len(title), 6)}.2f}" for title, size in sizes.items())
        yield f"{number:5}  {stage.rank:5}  {'  '.join(cells)}"


def _time(report: "Report") -> Iterator[str]:
    yield (
        f"Modelled time, not measured: {report.step_seconds:.4g} s a step of "
        f"{report.micro_batches} micro-batches, {report.tokens_per_second:,.0f} tokens a second, "
        f"MFU {report.mfu:.1%}."
    )
    for kind, seconds in report.seconds.items():
        yield f"  {kind:14}{seconds:9.3f} s{seconds / report.step_seconds:8.1%}"


def _limits(report: "Report") -> Iterator[str]:
    yield "Fused operators that fall back to PyTorch:" + ("" if report.fallbacks else " none")
    yield from (f"  {why}" for why in report.fallbacks)
    yield from _findings("Operators on the AI CPU, in a step:", report.on_ai_cpu)
    yield from _findings("Host syncs, in a step:", report.host_syncs)


def _findings(title: str, findings: list["Finding"]) -> Iterator[str]:
    yield title if findings else f"{title} none"
    yield from (f"{each.count:8}  {each.what}  {each.line}" for each in findings)
