"""What one of MindSpeed's flags is: translated, refused, or without effect."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron_npu.settings.options.option import flag_of


@dataclass(frozen=True)
class Flag:
    name: str
    meaning: str
    here: str  # what becomes of it, or the nearest alternative
    type: Callable[[str], Any] | None = None  # None for a switch
    translate: Callable[[Any, dict[str, Any]], None] | None = None
    is_refused: bool = False

    @property
    def spelling(self) -> str:
        return flag_of(self.name)

    @property
    def status(self) -> str:
        return "Translated" if self.translate else "Refused" if self.is_refused else "No effect"

    @property
    def help(self) -> str:
        return f"{self.meaning} {self.status} here. {self.here}"

    @property
    def parsing(self) -> dict[str, Any]:
        """The keywords of `add_argument`. A refused flag takes any words, so that it is named."""
        if self.is_refused:
            return {"nargs": "*"}
        return {"type": self.type} if self.type else {"action": "store_true"}
