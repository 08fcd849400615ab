"""The compilers that build the emulator."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from megatron_npu.errors import SetupError

SOURCES = Path(__file__).with_name("csrc")
_DEFAULTS = {"CC": "cc", "CXX": "c++", "NM": "nm"}


def run_tool(variable: str, *arguments: object, stdin: str = "") -> str:
    """Run the tool that an environment variable such as CC names, and return its output."""
    tool = shlex.split(os.environ.get(variable) or _DEFAULTS[variable])
    if shutil.which(tool[0]) is None:
        raise SetupError(
            f"Building the emulator needs {tool[0]}. Install a C++20 compiler and binutils "
            f"(build-essential on Debian), or point {variable} at yours."
        )
    command = [*tool, *map(str, arguments)]
    result = subprocess.run(command, input=stdin, text=True, capture_output=True, check=False)
    if result.returncode:
        raise SetupError(
            f"Building the emulator failed:\n{shlex.join(command)}\n{result.stderr[-4000:]}"
        )
    return result.stdout
