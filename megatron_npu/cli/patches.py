"""List the patches that megatron_npu applies to the installed Megatron, and their reasons."""

import argparse
import contextlib
import json
import sys

from megatron_npu.diagnostics.patches import adapt_and_check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", action="store_true", help="print a JSON list, an object per patch"
    )


def run(args: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # Megatron and torch_npu print on import
        adaptation = adapt_and_check()
    if args.json:
        fields = ("target", "action", "status", "reason", "source")
        records = [{name: getattr(patch, name) for name in fields} for patch in adaptation.patches]
        print(json.dumps(records, indent=2))
    else:
        print(adaptation.report())
    return 0
