"""Check this machine: versions, devices, fused operators, collectives and a few training steps."""

import argparse
import contextlib
import dataclasses
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from megatron_npu import MegatronNpuError, exec_adaptation
from megatron_npu.diagnostics.doctor import installation
from megatron_npu.diagnostics.doctor.findings import Finding, Printer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")


def run(args: argparse.Namespace) -> int:
    # Until the ranks have met, each has a report of its own, and one per node takes stdout.
    stdout = sys.stdout if os.environ.get("LOCAL_RANK", "0") == "0" else sys.stderr
    # Lines appear as the checks end, so that the last one places a crash or a hang.
    printer = Printer(sys.stderr if args.json else stdout)
    report: dict[str, Any] = {"version": 1, "backend": None, "emulated": False, "checks": []}
    with contextlib.redirect_stdout(sys.stderr), _quietly(), contextlib.ExitStack() as session:
        for finding in _examine(report, printer, session):
            printer.finding(finding)
            report["checks"].append(dataclasses.asdict(finding))
        failed = [check["name"] for check in report["checks"] if check["status"] == "fail"]
        where = "the emulator" if report["emulated"] else f"the {report['backend']} backend"
        printer.line(f"Failed: {', '.join(failed)}." if failed else f"No check failed on {where}.")
        if args.json and printer.is_on:
            print(json.dumps(report | {"ok": not failed}), file=stdout, flush=True)
    return 1 if failed else 0


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Keep libraries' warnings and our own notices out of what the user will paste."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        try:
            yield
        finally:
            logging.disable(logging.NOTSET)


def _examine(
    report: dict[str, Any], printer: Printer, session: contextlib.ExitStack
) -> Iterator[Finding]:
    installed = installation.examine()
    try:
        adaptation = exec_adaptation()
    except Exception as error:
        yield from installed
        # Our own errors name their remedy.
        remedy = "" if isinstance(error, MegatronNpuError) else installation.REINSTALL
        yield Finding.of_error("start-up", error, remedy)
        return

    from megatron_npu.diagnostics.doctor import machine
    from megatron_npu.diagnostics.doctor.team import Team

    report.update(backend=adaptation.backend, emulated=adaptation.emulated)
    team = session.enter_context(Team())
    printer.is_on = team.rank == 0
    yield from machine.examine(adaptation, team, installed)
