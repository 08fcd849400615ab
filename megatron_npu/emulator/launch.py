"""Start a command in the emulator's environment."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from megatron_npu.emulator.environment import FINDINGS_FILE, RACES_VARIABLE
from megatron_npu.errors import OptionError


def replace_process(command: list[str], environment: Mapping[str, str]) -> NoReturn:
    """Replace this process with `command`, so that its signals and exit status are the user's."""
    sys.stdout.flush()  # exec drops what is still buffered
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise OptionError(f"Cannot run {command[0]}: {error.strerror}.") from None


def run_for_races(command: list[str], environment: Mapping[str, str]) -> tuple[int, list[str]]:
    """Run `command` under the race detector, and return its exit status and the findings."""
    with tempfile.TemporaryDirectory(prefix="megatron-npu-races") as folder:
        try:
            process = subprocess.Popen(command, env={**environment, RACES_VARIABLE: folder})
        except OSError as error:
            raise OptionError(f"Cannot run {command[0]}: {error.strerror}.") from None
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the command too
        status = process.wait()
        path = Path(folder, FINDINGS_FILE)
        findings = path.read_text().split("\0")[:-1] if path.exists() else []
    return (128 - status if status < 0 else status), list(dict.fromkeys(findings))
