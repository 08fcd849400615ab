"""The accesses that may still be running on each stream, and those of them that a new one meets.

torch_npu calls in here while it holds its allocator's lock, and from any thread. So we take no lock
of our own, and change the lists only in single steps.
"""

import bisect
import collections
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.multiprocessing.reductions import StorageWeakRef

from megatron_npu.emulator.races.clocks import Clock, Clocks, join
from megatron_npu.emulator.races.regions import Region
from megatron_npu.emulator.source import source_line


@dataclass
class Block:
    """One allocation, on the device or pinned."""

    recorded_streams: set[int] = field(default_factory=set)
    freed_at: str | None = None
    # What the allocator waits for before it hands the memory out again.
    awaited: Clock = field(default_factory=dict)
    pinned: StorageWeakRef | None = None  # whose allocator waits for every copy


class Access(NamedTuple):
    region: Region
    is_write: bool
    what: str  # the operator and its source line
    stream: int | None  # None for the host
    time: int = 0
    block: Block | None = None


class History:
    def __init__(self) -> None:
        self.clocks = Clocks()
        self._accesses: dict[int, list[Access]] = collections.defaultdict(list)
        self._blocks: dict[int, Block] = {}
        self._addresses: list[int] = []  # of the blocks, in order
        self._pinned_until: Clock = {}

    def allocate(self, address: int) -> None:
        if address not in self._blocks:
            bisect.insort(self._addresses, address)
        self._blocks[address] = Block()

    def free(self, address: int) -> None:
        if (block := self._blocks.pop(address, None)) is None:
            return
        self._addresses.remove(address)
        block.freed_at = source_line()
        for stream in block.recorded_streams:
            join(block.awaited, self.clocks.streams[stream])

    def record_stream(self, address: int, stream: int) -> None:
        if block := self._blocks.get(address):
            block.recorded_streams.add(stream)

    def erase_stream(self, address: int, stream: int) -> None:
        if block := self._blocks.get(address):
            block.recorded_streams.discard(stream)

    def block_at(self, address: int) -> Block | None:
        while index := bisect.bisect_right(self._addresses, address):
            # Another thread may have just changed the list, and then we search again.
            around = self._addresses[index - 1 : index + 1]
            if bisect.bisect_right(around, address) == 1:
                return self._blocks.get(around[0])
        return None

    def has_pinned_copies(self) -> bool:
        """Whether a copy from or to pinned memory may be running."""
        host = self.clocks.host
        return any(host.get(stream, 0) < time for stream, time in self._pinned_until.copy().items())

    def add(self, access: Access) -> None:
        assert access.stream is not None
        accesses = self._accesses[access.stream]
        finished = self.clocks.host.get(access.stream, 0)
        if accesses and accesses[0].time <= finished:
            del accesses[: bisect.bisect_right(accesses, finished, key=lambda old: old.time)]
        accesses.append(access)
        if access.block and access.block.pinned:
            self._pinned_until[access.stream] = access.time

    def conflicts(self, new: Access, clock: Clock) -> Iterator[Access]:
        """Yield the accesses that `clock` does not cover, and that must not run beside `new`."""
        for stream, accesses in self._accesses.copy().items():
            covered = clock.get(stream, 0)
            for old in reversed(accesses) if stream != new.stream else ():
                if old.time <= covered:
                    break
                is_a_hazard = old.is_write or new.is_write
                if is_a_hazard and old.region.overlaps(new.region) and not _was_awaited(old):
                    yield old


def _was_awaited(access: Access) -> bool:
    """Whether the access's memory has been freed, and its allocator has waited for the access."""
    block = access.block
    if block is None or access.stream is None:
        return False
    if block.pinned:
        return block.pinned.expired()
    return access.time <= block.awaited.get(access.stream, 0)
