"""The record of one patch."""

from dataclasses import dataclass
from typing import Literal

from megatron_npu.releases import Releases

Action = Literal["replace", "wrap", "add"]
Status = Literal["applied", "native", "absent"]


@dataclass(frozen=True)
class Patch:
    """What was done to one target, and why.

    The status `native` means that this release needs no patch, and `absent` that the target's part
    of Megatron is not installed.
    """

    target: str
    action: Action
    releases: Releases
    status: Status
    reason: str
    source: str = ""  # the file and the line that made the patch
