"""One run of the doctor, from the installed versions to a few training steps.

torch is imported only once the adaptation has succeeded, so that a machine on which it does not
load still gets a report.
"""

import contextlib
import dataclasses
import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from megatron_npu.adaptor import exec_adaptation
from megatron_npu.diagnostics.doctor import installation
from megatron_npu.diagnostics.doctor.findings import Finding
from megatron_npu.errors import MegatronNpuError

_FORMAT_VERSION = 1


@dataclass
class Report:
    """What the doctor has found so far. It fills as the checks run."""

    backend: str | None = None
    emulated: bool = False
    findings: list[Finding] = field(default_factory=list)
    # Once the ranks have met, all have the same findings, and only the first need show them.
    is_duplicate: bool = False

    @property
    def failed(self) -> list[str]:
        """The names of the checks that have failed."""
        return [finding.name for finding in self.findings if finding.status == "fail"]

    def as_json(self) -> dict[str, Any]:
        """Return the object that `megatron-npu doctor --json` prints."""
        return {
            "version": _FORMAT_VERSION,
            "backend": self.backend,
            "emulated": self.emulated,
            "checks": [dataclasses.asdict(finding) for finding in self.findings],
            "ok": not self.failed,
        }


@contextlib.contextmanager
def examination(report: Report) -> Iterator[Iterator[Finding]]:
    """Give an iterator that runs the checks one by one, and adds each finding to `report`.

    The ranks wait for each other as they leave the block. Show the report inside it, because
    torchrun ends all ranks as soon as one exits with an error.
    """

    def recorded(findings: Iterator[Finding]) -> Iterator[Finding]:
        for finding in findings:
            report.findings.append(finding)
            yield finding

    with _quietly(), contextlib.ExitStack() as session:
        yield recorded(_run_checks(report, session))


def _run_checks(report: Report, session: contextlib.ExitStack) -> Iterator[Finding]:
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

    report.backend = adaptation.backend
    report.emulated = adaptation.emulated
    team = session.enter_context(Team())
    report.is_duplicate = team.rank != 0
    yield from machine.examine(adaptation, team, installed)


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
