"""Check this machine: versions, devices, fused operators, collectives and a few training steps."""

import argparse
import contextlib
import dataclasses
import json
import logging
import sys
import warnings
from collections.abc import Iterator

from megatron_npu import MegatronNpuError, exec_adaptation
from megatron_npu.cli.doctor import installation
from megatron_npu.cli.doctor.findings import Finding, Printer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")


def run(args: argparse.Namespace) -> int:
    # Lines appear as the checks end, so that the last one places a crash or a hang.
    printer, stdout = Printer(sys.stderr if args.json else sys.stdout), sys.stdout
    with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as session:
        session.enter_context(_quietly())
        findings = []
        for finding in _examine(printer, session):
            printer.finding(finding)
            findings.append(finding)
        failed = [finding.name for finding in findings if finding.status == "fail"]
        printer.line(f"Failed: {', '.join(failed)}." if failed else "No check failed.")
        if args.json and printer.is_on:
            checks = list(map(dataclasses.asdict, findings))
            report = {"version": 1, "ok": not failed, "checks": checks}
            print(json.dumps(report), file=stdout, flush=True)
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


def _examine(printer: Printer, session: contextlib.ExitStack) -> Iterator[Finding]:
    installed = installation.examine()
    try:
        adaptation = exec_adaptation()
    except Exception as error:
        yield from installed
        # Our own errors name their remedy.
        remedy = "" if isinstance(error, MegatronNpuError) else installation.REINSTALL
        yield Finding.of_error("start-up", error, remedy)
        return

    from megatron_npu.cli.doctor import machine
    from megatron_npu.cli.doctor.team import Team

    team = session.enter_context(Team())
    printer.is_on = team.rank == 0
    yield from machine.examine(adaptation, team, installed)
