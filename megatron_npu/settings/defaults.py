"""The default of each argument of the last parser, to tell what the user has given."""

import sys
from typing import Any

from megatron_npu.settings.options.option import flag_of

defaults: dict[str, Any] = {}


def is_typed(name: str) -> bool:
    """Whether an argument's flag is on the command line, even with its default as the value."""
    return any(word.partition("=")[0] == flag_of(name) for word in sys.argv)
