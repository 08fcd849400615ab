"""Check a mapping from a user's file against the keys that it may have."""

import difflib
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

from megatron_npu.errors import OptionError

Parser = Callable[[Any], Any]
_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring = 2, 200


def suggestion(name: object, known: Collection[str]) -> str:
    close = difflib.get_close_matches(str(name), known, n=1)
    return f"Did you mean {close[0]}?" if close else f"There are: {', '.join(known)}."


def shown(value: object) -> str:
    """Briefly: YAML's aliases make a small file a vast value."""
    return _BRIEF.repr(value)


def checked_section(section: Any, parsers: Mapping[str, Parser], where: str) -> dict[str, Any]:
    """Each parser raises a ValueError that says what it takes. A null leaves the default."""
    if not isinstance(section, Mapping):
        raise OptionError(f"{where} must hold keys and values, not {shown(section)}.")
    values = {}
    for key, value in section.items():
        if key not in parsers:
            raise OptionError(f"{where} has the unknown key {key!r}. {suggestion(key, parsers)}")
        try:
            if value is not None:
                values[key] = parsers[key](value)
        except ValueError as error:
            raise OptionError(f"{where}: {key} must be {error}, not {shown(value)}.") from None
    return values


def one_of(*choices: Any) -> Parser:
    def parse(value: Any) -> Any:
        # By type too: 1 would pass for True.
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            raise ValueError(
                " or ".join(
                    str(choice).lower() if choice in (True, False) else choice for choice in choices
                )
            )
        return value

    return parse


switch = one_of(True, False)
