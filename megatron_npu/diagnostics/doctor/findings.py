"""The outcome of one of the doctor's checks."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megatron_npu.errors import MegatronNpuError

Status = Literal["off", "ok", "warn", "fail"]
SEVERITY: tuple[Status, ...] = ("off", "ok", "warn", "fail")
_LONGEST_ERROR = 800
_ADDRESS = re.compile(r"(?<![\w.])\d{1,3}(\.\d{1,3}){3}(?![\w.]\w)")


class WrongResultError(MegatronNpuError):
    """The device computed something, and it is not what it should be."""


@dataclass
class Finding:
    """A check's name and status, what it saw, and what the user can do about it."""

    name: str
    status: Status
    detail: str
    remedy: str = ""

    def __post_init__(self) -> None:
        # A report is pasted in public, so it hides the user's home and addresses.
        self.detail = _ADDRESS.sub("ADDRESS", self.detail)
        if (home := str(Path.home())) != "/":
            self.detail = re.sub(rf"{re.escape(home)}(?![\w.-])", "~", self.detail)

    @classmethod
    def of_error(cls, name: str, error: Exception, remedy: str) -> "Finding":
        """Return the failure of a check that has raised `error`, on one line of limited length."""
        kind = "" if isinstance(error, MegatronNpuError) else f"{type(error).__name__}: "
        return cls(name, "fail", kind + " ".join(str(error).split())[:_LONGEST_ERROR], remedy)


def attempt(name: str, check: Callable[[], str], remedy: str) -> Finding:
    """Run `check`, which returns what it has found to hold or else raises, and give its finding."""
    try:
        return Finding(name, "ok", check())
    except Exception as error:
        return Finding.of_error(name, error, remedy)
