"""The modelled time of a whole step, and where it goes."""

import collections
from collections.abc import Iterable, Sequence

import numpy

from megatron_npu.rehearsal.clock.costs import Costs
from megatron_npu.rehearsal.clock.timeline import Lane, Timeline, play
from megatron_npu.rehearsal.events import (
    ATTENTION,
    MATMUL,
    OTHER,
    Collective,
    HostSync,
    Kernel,
    Recording,
    Transfers,
)

COMMUNICATION, BUBBLE, HOST = "communication", "bubble", "host"
_WAITING = "waiting"  # for another stream or another rank
_COPYING = "copying"  # to or from the host
MOST_EVENTS = 3_000_000  # that are played. A longer step is extrapolated from two shorter ones.

_Spans = numpy.ndarray  # [2, count]: starts and ends


def timelines(recordings: Sequence[Recording], repeats: int, costs: Costs) -> list[Timeline]:
    """Play the recordings, each lengthened by this many periods."""
    return play({each.rank: each.lengthened(repeats) for each in recordings}, costs)


def most_repeats(recordings: Sequence[Recording], events: int) -> int:
    """Return by how many periods the recordings can be lengthened within this many events."""
    room = events - sum(len(each.events) for each in recordings)
    return max(room, 0) // max(sum(len(each.repeated) for each in recordings), 1)


def seconds_of(recordings: Sequence[Recording], repeats: int, costs: Costs) -> dict[str, float]:
    """Return the seconds of the step by where they go, as the mean over the stages."""
    played = max(most_repeats(recordings, MOST_EVENTS), 2)
    if repeats <= played:
        return _divided(timelines(recordings, repeats, costs))
    shorter, longer = (_divided(timelines(recordings, n, costs)) for n in (played // 2, played))
    further = (repeats - played) / (played - played // 2)
    return {kind: longer[kind] + further * max(longer[kind] - shorter[kind], 0) for kind in longer}


def _divided(stages: Sequence[Timeline]) -> dict[str, float]:
    step = max(stage.end for stage in stages)
    parts = [_of_a_stage(stage, step) for stage in stages]
    return {kind: sum(part[kind] for part in parts) / len(parts) for kind in parts[0]}


def _of_a_stage(stage: Timeline, step: float) -> dict[str, float]:
    """Each moment goes to the first that applies to it.

    A kernel runs. Or the device is held up by a collective that runs, or by another stage. Or
    nothing holds it up, and it lacks work because the host is busy.

    Kernels on two streams share the device's cores, so where they ran at once, both count, and the
    step is longer by that much. A copy to or from the host takes no core.
    """
    spans = _spans_by_kind(stage)
    kernels = (MATMUL, ATTENTION, OTHER)
    seconds = {kind: sum(float((x[1] - x[0]).sum()) for x in spans[kind]) for kind in kernels}
    on_cores = [each for kind in kernels for each in spans[kind]]
    busy = [*on_cores, *spans[_COPYING]]
    computing = _covered(*busy)
    seconds[OTHER] += computing - _covered(*on_cores)
    is_sync = numpy.array([isinstance(event, HostSync) for event in stage.host.events], dtype=bool)
    last_work = max(each[1].max(initial=0.0) for each in (*busy, _spans(stage.host)[:, ~is_sync]))
    held = [*spans[_WAITING], _spans(stage.host)[:, is_sync], numpy.array([[last_work], [step]])]
    held_up = _covered(*busy, *held) - computing
    communicating = [*busy, *spans[COMMUNICATION]]
    seconds[BUBBLE] = _covered(*communicating, *held) - _covered(*communicating)
    seconds[COMMUNICATION] = held_up - seconds[BUBBLE]
    seconds[HOST] = step - computing - held_up
    order = (MATMUL, ATTENTION, OTHER, COMMUNICATION, BUBBLE, HOST)
    return {kind: max(seconds[kind], 0.0) for kind in order}


def _spans_by_kind(stage: Timeline) -> dict[str, list[_Spans]]:
    """Return the spans of each kind of work, and those in which the main stream waits."""
    spans: dict[str, list[_Spans]] = collections.defaultdict(list)
    kinds = {number: numpy.array(list(_kinds(lane))) for number, lane in stage.streams.items()}
    main = max(kinds, key=lambda number: (kinds[number] == OTHER).sum(), default=None)
    for number, lane in stage.streams.items():
        for kind in (MATMUL, ATTENTION, OTHER, _COPYING, COMMUNICATION):
            spans[kind].append(_spans(lane)[:, kinds[number] == kind])
        if number == main:
            is_waiting = numpy.isin(kinds[number], (_WAITING, COMMUNICATION))
            spans[_WAITING].append(_spans(lane)[:, is_waiting])
    return spans


def _kinds(lane: Lane) -> Iterable[str]:
    for event in lane.events:
        if isinstance(event, Kernel):
            yield _COPYING if event.work.host_bytes else event.work.kind
        else:
            yield COMMUNICATION if isinstance(event, (Collective, Transfers)) else _WAITING


def _spans(lane: Lane) -> _Spans:
    return numpy.array([lane.starts, lane.ends]).reshape(2, -1)


def _covered(*spans: _Spans) -> float:
    """Return the length of the union of some spans."""
    if not spans:
        return 0.0
    starts, ends = numpy.concatenate(spans, axis=1)
    order = starts.argsort(kind="stable")
    reached = numpy.maximum.accumulate(ends[order])
    new_from = numpy.maximum(starts[order], numpy.r_[0.0, reached[:-1]][: len(order)])
    return float(numpy.maximum(reached - new_from, 0).sum())
