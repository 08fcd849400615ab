"""Flags that no parser knows end the run in one message with all else that is refused."""

import argparse
import difflib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from megatron_npu.errors import MegatronNpuError

# NVIDIA's scripts declare these flags only where ModelOpt is installed.
_OF_MODELOPT = ("--export-", "--modelopt-", "--qad-", "--flextron")


class UnknownFlags:
    """Collects the words that one parser does not know."""

    def __init__(self) -> None:
        self._words: list[str] = []

    def collect_from(self, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Have `parser` leave them to us. It would exit at once, under pages of usage."""

        def parse_args(*args: Any, **kwargs: Any) -> argparse.Namespace:
            parsed, self._words = parser.parse_known_args(*args, **kwargs)
            return parsed

        self._parser = parser
        vars(parser)["parse_args"] = parse_args
        return parser

    def refuse(self, check_the_rest: Callable[[], None]) -> None:
        """Exit if there were any, and name with them whatever `check_the_rest` raises."""
        if not self._words:
            return
        lines = [f"{self._parser.prog}: error: unrecognized arguments: {' '.join(self._words)}"]
        for flag in (word.partition("=")[0] for word in self._words if word.startswith("--")):
            close = difflib.get_close_matches(flag, self._parser._option_string_actions, 1, 0.85)
            lines += [f"  For {flag}, did you mean {known}?" for known in close]
        lines.append("Neither this Megatron nor megatron_npu has them; --help lists their flags.")
        if any(word.startswith(_OF_MODELOPT) for word in self._words):
            lines.append("Distillation, quantization and Flextron need ModelOpt, which we lack.")
        with suppress(Exception):  # a check may need the value of a misspelt flag
            try:
                check_the_rest()
            except MegatronNpuError as error:
                lines.append(str(error))
        self._parser.exit(2, "\n".join(lines) + "\n")
