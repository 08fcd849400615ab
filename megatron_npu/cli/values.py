"""The types of flags that several commands have."""

import argparse
import re
from collections.abc import Callable
from typing import Any

from megatron_npu.settings.options import parsers


def flag_type(parse: Callable[[Any], Any]) -> Callable[[str], Any]:
    def checked(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"give {error}, not {text!r}") from None

    return checked


positive, whole = flag_type(parsers.positive_whole_number), flag_type(parsers.whole_number)


def memory_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(i?)B", text, re.IGNORECASE)
    if match:
        size = float(match[1]) * (1024 if match[3] else 1000) ** ("MGT".index(match[2].upper()) + 2)
        if 2**22 <= size <= 2**40:
            return int(size)
    raise argparse.ArgumentTypeError(f"give a size from 4MiB to 1TiB, such as 2GiB, not {text!r}")
