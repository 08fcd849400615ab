"""Tell the user of each race or hang once, and leave it where `emulate --races` will find it."""

import os
import sys
from pathlib import Path

from megatron_npu.emulator.environment import FINDINGS_FILE, RACES_VARIABLE

# What this process has found.
FOUND: list[str] = []


def folder() -> Path | None:
    """The folder that all processes of the command share, if it runs under `--races`."""
    name = os.environ.get(RACES_VARIABLE)
    return Path(name) if name else None


def report(finding: str) -> None:
    shared = folder()
    if shared is None or finding in FOUND:
        return
    FOUND.append(finding)
    sys.stderr.write(f"megatron-npu: {finding}\n")  # in one piece, since ranks write at once
    sys.stderr.flush()
    with (shared / FINDINGS_FILE).open("a") as file:
        file.write(f"{finding}\0")
