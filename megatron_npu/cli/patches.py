"""List what adaptation does to the installed Megatron."""

import argparse
import contextlib
import importlib
import json
import sys

from megatron_npu import exec_adaptation
from megatron_npu.patching.targets import is_installed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", action="store_true", help="print a JSON list, an object per patch"
    )


def run(args: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # Megatron and torch_npu print on import
        adaptation = exec_adaptation()
        if is_installed("megatron.training"):
            # Its patches are checked as it is imported. A checkout may lack its dependencies.
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module("megatron.training")
    if args.json:
        fields = ("target", "action", "status", "reason")
        records = [{name: getattr(patch, name) for name in fields} for patch in adaptation.patches]
        print(json.dumps(records, indent=2))
    else:
        print(adaptation.report())
    return 0
