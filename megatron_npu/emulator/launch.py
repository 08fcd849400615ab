"""Start a command in the emulator's environment."""

import os
import sys
from collections.abc import Mapping
from typing import NoReturn

from megatron_npu.errors import OptionError


def replace_process(command: list[str], environment: Mapping[str, str]) -> NoReturn:
    """Replace this process with `command`, so that its signals and exit status are the user's."""
    sys.stdout.flush()  # exec drops what is still buffered
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise OptionError(f"Cannot run {command[0]}: {error.strerror}.") from None
