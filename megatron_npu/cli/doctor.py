"""Check this machine: versions, devices, fused operators, collectives and a few training steps."""

import argparse
import contextlib
import json
import os
import sys
import textwrap

from megatron_npu.diagnostics.doctor.examination import Report, examination
from megatron_npu.diagnostics.doctor.findings import Finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")


def run(args: argparse.Namespace) -> int:
    # Until the ranks have met, each has a report of its own, and one per node takes stdout.
    stdout = sys.stdout if os.environ.get("LOCAL_RANK", "0") == "0" else sys.stderr
    text_stream = sys.stderr if args.json else stdout
    report = Report()
    with contextlib.redirect_stdout(sys.stderr), examination(report) as findings:
        # Lines appear as the checks end, so that the last one places a crash or a hang.
        for finding in findings:
            if not report.is_duplicate:
                print(_as_text(finding), file=text_stream, flush=True)
        if not report.is_duplicate:
            print(_last_line(report), file=text_stream, flush=True)
            if args.json:
                print(json.dumps(report.as_json()), file=stdout, flush=True)
    return 1 if report.failed else 0


def _as_text(finding: Finding) -> str:
    status = "FAIL" if finding.status == "fail" else finding.status
    text = f"{status:6}{finding.name:16}{finding.detail}"
    if finding.remedy:
        text += "\n" + textwrap.indent(f"Remedy: {finding.remedy}", " " * 22)
    return text


def _last_line(report: Report) -> str:
    if report.failed:
        return f"Failed: {', '.join(report.failed)}."
    where = "the emulator" if report.emulated else f"the {report.backend} backend"
    return f"No check failed on {where}."
