"""Write timelines in the Trace Event format, which Perfetto and Chrome read."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_npu.files import atomic_write
from megatron_npu.rehearsal.clock.step import COMMUNICATION, HOST
from megatron_npu.rehearsal.clock.timeline import Lane, Timeline
from megatron_npu.rehearsal.events import Collective, Event, HostSync, HostWork, Kernel, Transfers

MOST_EVENTS = 1_000_000  # about 100 MB, which a browser still opens


def write_trace(path: Path, stages: Sequence[Timeline]) -> None:
    """Write a process for each stage, with a thread for its host and for each stream."""
    with atomic_write(path, "w") as file:
        file.write('{"otherData": {"times": "modelled"}, "traceEvents": [\n')
        for index, entry in enumerate(_entries(stages)):
            file.write((",\n" if index else "") + json.dumps(entry, separators=(",", ":")))
        file.write("\n]}\n")


def _entries(stages: Sequence[Timeline]) -> Iterator[dict[str, Any]]:
    for number, stage in enumerate(stages):
        name = f"stage {number}, rank {stage.rank} (modelled)"
        yield {"ph": "M", "name": "process_name", "pid": number, "args": {"name": name}}
        lanes = {"host": stage.host} | {f"stream {n}": x for n, x in sorted(stage.streams.items())}
        for thread, (title, lane) in enumerate(lanes.items()):
            place = {"pid": number, "tid": thread}
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": title}}
            yield from (entry | place for entry in _slices(lane))


def _slices(lane: Lane) -> Iterator[dict[str, Any]]:
    for event, start, end in zip(lane.events, lane.starts, lane.ends, strict=True):
        if label := _label(event):
            first, last = round(start * 1e6, 3), round(end * 1e6, 3)  # in microseconds
            yield {"ph": "X", **label, "ts": first, "dur": round(last - first, 3)}


def _label(event: Event) -> dict[str, Any] | None:
    if isinstance(event, Kernel):
        return {"name": event.name, "cat": event.work.kind}
    if isinstance(event, Collective):
        details = {"ranks": len(event.ranks), "bytes": sum(event.sizes)}
        return {"name": event.name, "cat": COMMUNICATION, "args": details}
    if isinstance(event, Transfers):
        verbs = (
            f"send to {x.peer}" if x.is_send else f"receive from {x.peer}" for x in event.transfers
        )
        return {"name": ", ".join(verbs), "cat": COMMUNICATION}
    if isinstance(event, HostWork):
        return {"name": event.name, "cat": HOST}
    if isinstance(event, HostSync):
        return {"name": f"host sync: {event.cause}", "cat": HOST, "args": {"line": event.line}}
    return None
