"""The types of flags that several commands have."""

import argparse
import re
from collections.abc import Callable
from typing import TypeVar

from megatron_npu.settings.options import parsers

Value = TypeVar("Value")

_POWERS = {"M": 2, "G": 3, "T": 4}


def flag_type(parse: Callable[[str], Value]) -> Callable[[str], Value]:
    """Turn one of the options' parsers into an argparse type whose error says what to give."""

    def checked(text: str) -> Value:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"give {error}, not {text!r}") from None

    return checked


positive = flag_type(parsers.positive_whole_number)
whole = flag_type(parsers.whole_number)


def memory_size(text: str) -> int:
    """Parse a size such as 2GiB or 500MB into bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(i?)B", text, re.IGNORECASE)
    if match:
        number, prefix, is_binary = match.groups()
        size = float(number) * (1024 if is_binary else 1000) ** _POWERS[prefix.upper()]
        if 2**22 <= size <= 2**40:
            return int(size)
    raise argparse.ArgumentTypeError(f"give a size from 4MiB to 1TiB, such as 2GiB, not {text!r}")


def after_dashes(words: list[str]) -> list[str]:
    """Return the rest of a command line without the `--` that argparse leaves before it."""
    return words[1:] if words[:1] == ["--"] else words
