"""What a rank launches in a step, in the host's order. No event depends on a chip's speed.

An event refers to earlier work by how far back it lies on its stream. So a stretch of the events
can be repeated, which is how a rehearsal of a few micro-batches stands for a step of many.
"""

from dataclasses import dataclass
from typing import NamedTuple

MATMUL, ATTENTION, OTHER = "matmul", "attention", "other"


class Work(NamedTuple):
    """What one call of an operator has to do."""

    kind: str  # MATMUL, ATTENTION or OTHER
    launches: int
    flops: float
    dtype: str  # of those flops
    device_bytes: int  # read and written
    host_bytes: int = 0  # copied to or from the host


class Kernel(NamedTuple):
    stream: int
    name: str
    work: Work
    on_ai_cpu: tuple[str, str] | None = None  # its name with its dtype, and its source line


class Collective(NamedTuple):
    """A collective of HCCL's.

    Attributes:
        group: the process group's name, which is the same on all its ranks.
        sizes: the bytes of the whole tensor or, for an all-to-all, those for each rank.
        fused_with: the GEMM that MC2 overlaps with it, and that was launched just before.
    """

    stream: int
    name: str
    group: str
    ranks: tuple[int, ...]
    sizes: tuple[int, ...]
    fused_with: Work | None = None


class Transfer(NamedTuple):
    is_send: bool
    peer: int
    size: int


class Transfers(NamedTuple):
    """Sends and receives that start together."""

    stream: int
    group: str
    transfers: tuple[Transfer, ...]


class Wait(NamedTuple):
    """A stream waits for all that `source` has been given, but for the last `back` events."""

    stream: int
    source: int
    back: int


class HostSync(NamedTuple):
    """The host waits likewise, or for every stream if `source` is None."""

    source: int | None
    back: int
    cause: str
    line: str
    blocks: bool = True  # false for one that only some releases of CANN have


class HostWork(NamedTuple):
    """An operator on the host, on state that the job has offloaded."""

    name: str
    size: int  # the bytes that it reads and writes


Event = Kernel | Collective | Transfers | Wait | HostSync | HostWork


@dataclass(frozen=True)
class Recording:
    """One rank's step. `events[period]` is what some more micro-batches would add to it."""

    rank: int
    events: list[Event]
    period: slice | None = None

    def lengthened(self, repeats: int) -> list[Event]:
        """Return the events of a step with this many more periods."""
        if self.period is None:
            return self.events
        head, tail = self.events[: self.period.stop], self.events[self.period.stop :]
        return head + self.events[self.period] * repeats + tail

    @property
    def repeated(self) -> list[Event]:
        return [] if self.period is None else self.events[self.period]
