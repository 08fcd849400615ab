"""The record of one patch."""

from dataclasses import dataclass
from typing import Literal

from megatron_npu.releases import Releases

Action = Literal["replace", "wrap", "add"]
Status = Literal["applied", "native", "absent"]


@dataclass(frozen=True)
class Patch:
    """`native`: this release needs no patch. `absent`: that part of Megatron is not installed."""

    target: str
    action: Action
    releases: Releases
    status: Status
    reason: str
