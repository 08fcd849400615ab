"""Play the recorded ranks against each other, with a clock for each host and each stream.

Ranks that were not rehearsed keep step with the one of their stage, so only a rehearsed rank can
keep another waiting.
"""

import collections
from array import array
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from megatron_npu.rehearsal.clock.costs import Costs
from megatron_npu.rehearsal.events import (
    Collective,
    Event,
    HostSync,
    HostWork,
    Kernel,
    Transfers,
    Wait,
)

# When each rehearsed rank has reached a collective or a transfer, by what names it on all of them.
Arrivals = dict[Hashable, dict[int, float]]


@dataclass
class Lane:
    """The events of a stream or a host, with the seconds at which each began and ended."""

    events: list[Event] = field(default_factory=list)
    starts: "array[float]" = field(default_factory=lambda: array("d"))
    ends: "array[float]" = field(default_factory=lambda: array("d"))

    def add(self, event: Event, start: float, end: float) -> None:
        self.events.append(event)
        self.starts.append(start)
        self.ends.append(end)

    @property
    def end(self) -> float:
        return self.ends[-1] if self.ends else 0.0


@dataclass
class Timeline:
    """One rank's step. The host's lane has its host syncs and its own work, but no launch."""

    rank: int
    host: Lane
    streams: dict[int, Lane]
    end: float


def play(steps: Mapping[int, Sequence[Event]], costs: Costs) -> list[Timeline]:
    """Return the timelines of the ranks whose events are given, all starting at 0."""
    arrivals: Arrivals = {}
    ranks = [_Rank(rank, events, costs, set(steps), arrivals) for rank, events in steps.items()]
    while sum(rank.advance() for rank in ranks):
        pass
    if stuck := [rank.number for rank in ranks if not rank.is_done]:
        raise RuntimeError(f"The steps of ranks {stuck} wait for each other, and would hang.")
    return [rank.timeline() for rank in ranks]


@dataclass
class _Stream:
    done: Lane = field(default_factory=Lane)
    given: int = 0
    # Each event with the time of its launch, and with what it waits for.
    queue: collections.deque[tuple[Event, float, object]] = field(default_factory=collections.deque)


class _Rank:
    def __init__(
        self,
        number: int,
        events: Sequence[Event],
        costs: Costs,
        rehearsed: set[int],
        arrivals: Arrivals,
    ) -> None:
        self.number = number
        self._events, self._next = events, 0
        self._costs, self._rehearsed, self._arrivals = costs, rehearsed, arrivals
        self._now, self._host = 0.0, Lane()
        self._streams: dict[int, _Stream] = collections.defaultdict(_Stream)
        self._uses: collections.Counter[Hashable] = collections.Counter()
        self._seconds: dict[Event, float] = {}
        self._companies: dict[str, int] = {}  # how many ranks of each group were rehearsed

    @property
    def is_done(self) -> bool:
        is_launched = self._next == len(self._events)
        return is_launched and not any(stream.queue for stream in self._streams.values())

    def timeline(self) -> Timeline:
        lanes = {number: stream.done for number, stream in self._streams.items()}
        end = max([self._now, *(lane.end for lane in lanes.values())])
        return Timeline(self.number, self._host, lanes, end)

    def advance(self) -> int:
        """Go on until the host and every stream wait for another rank. Return the events run."""
        total = 0
        while ran := self._launch() + sum(map(self._drain, list(self._streams.values()))):
            total += ran
        return total

    def _launch(self) -> int:
        first, constants = self._next, self._costs.constants
        while self._next < len(self._events):
            event = self._events[self._next]
            if isinstance(event, HostSync):
                if not self._synchronize(event):
                    break
            elif isinstance(event, HostWork):
                start, self._now = self._now, self._now + self._costs.of_host_work(event)
                self._host.add(event, start, self._now)
            else:
                awaited: object = None
                if isinstance(event, Kernel):
                    self._now += event.work.launches * constants.launch
                elif isinstance(event, Wait):
                    awaited = self._streams[event.source].given - event.back
                elif isinstance(event, Transfers) or not event.fused_with:
                    self._now += constants.collective
                    awaited = list(self._meetings(event))
                stream = self._streams[event.stream]
                stream.queue.append((event, self._now, awaited))
                stream.given += 1
            self._next += 1
        return self._next - first

    def _synchronize(self, event: HostSync) -> bool:
        if not event.blocks:
            return True
        sources = list(self._streams) if event.source is None else [event.source]
        ends = [self._end_of(each, self._streams[each].given - event.back) for each in sources]
        if None in ends:
            return False
        start, self._now = self._now, max([self._now, *filter(None, ends)])
        self._host.add(event, start, self._now)
        return True

    def _end_of(self, stream: int, count: int) -> float | None:
        """Return when a stream's first `count` events have ended, or None if that is still open."""
        ends = self._streams[stream].done.ends
        if count <= 0:
            return 0.0
        return ends[count - 1] if count <= len(ends) else None

    def _meetings(self, event: Collective | Transfers) -> Iterator[tuple[Hashable, int]]:
        """Yield a name for each part of an event, and how many rehearsed ranks take part in it."""
        if isinstance(event, Collective):
            if event.group not in self._companies:
                self._companies[event.group] = len(self._rehearsed.intersection(event.ranks))
            parts: list[tuple[Hashable, int]] = [(event.group, self._companies[event.group])]
        else:
            parts = [
                (
                    (event.group, *((self.number, peer) if is_send else (peer, self.number))),
                    1 + (peer in self._rehearsed),
                )
                for is_send, peer, _ in event.transfers
            ]
        for channel, company in parts:
            self._uses[channel] += 1
            yield (channel, self._uses[channel]), company

    def _drain(self, stream: _Stream) -> int:
        waiting, now = len(stream.queue), stream.done.end
        while stream.queue:
            event, launched, awaited = stream.queue[0]
            start = max(now, launched)
            span = self._span(event, start, awaited)
            if span is None:
                break
            stream.done.add(event, *span)
            stream.queue.popleft()
            now = span[1]
        return waiting - len(stream.queue)

    def _span(self, event: Event, ready: float, awaited: object) -> tuple[float, float] | None:
        """Return when an event runs, or None if that depends on what another has yet to run."""
        if isinstance(event, Wait):
            assert isinstance(awaited, int)
            end = self._end_of(event.source, awaited)
            return None if end is None else (ready, max(ready, end))
        if not isinstance(awaited, list):
            return ready, ready + self._duration(event)
        starts = [self._meet(name, company, ready) for name, company in awaited]
        if None in starts:
            return None
        start = max([ready, *filter(None, starts)])
        return start, start + self._duration(event)

    def _meet(self, name: Hashable, company: int, ready: float) -> float | None:
        if company == 1:
            return ready
        arrived = self._arrivals.setdefault(name, {})
        arrived[self.number] = ready
        return max(arrived.values()) if len(arrived) == company else None

    def _duration(self, event: Event) -> float:
        if event not in self._seconds:
            if isinstance(event, Kernel):
                seconds = self._costs.of_kernel(event)
            elif isinstance(event, Collective):
                seconds = self._costs.of_collective(event, self.number)
            else:
                assert isinstance(event, Transfers)
                seconds = max(self._costs.of_transfer(x, self.number) for x in event.transfers)
            self._seconds[event] = seconds
        return self._seconds[event]
