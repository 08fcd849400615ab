"""Collect a rank's events, with those of torch_npu's own streams among them."""

import collections
from typing import Any

import torch_npu
from torch_npu.utils import _npu_trace

from megatron_npu.emulator.source import source_line
from megatron_npu.rehearsal.events import Collective, Event, HostSync, Kernel, Transfers, Wait


class Recorder:
    """Follows this process's streams from its making on. That cannot be undone."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._numbers: dict[int, int] = {}  # of the streams, by their handles
        self._given: collections.Counter[int] = collections.Counter()  # events, by stream
        self._marks: dict[int, tuple[int, int]] = {}  # where each of torch's events was recorded
        self._follow_streams()

    def number_of(self, handle: int) -> int:
        return self._numbers.setdefault(handle, len(self._numbers))

    def current_stream(self) -> int:
        device = torch_npu._C._npu_getDevice()
        return self.number_of(torch_npu._C._npu_getCurrentRawStream(device))

    def launch(self, event: Kernel | Collective | Transfers | Wait) -> None:
        self.events.append(event)
        self._given[event.stream] += 1

    def synchronize(self, stream: int | None, cause: str, blocks: bool = True) -> None:
        """Note that the host waits for a stream, or for all of them."""
        self.events.append(HostSync(stream, 0, cause, source_line(), blocks))

    def take(self) -> list[Event]:
        """Return the events so far, and start a new list."""
        events, self.events = self.events, []
        return events

    def _follow_streams(self) -> None:
        callbacks: dict[str, Any] = {
            "event_record": self._mark,
            "event_wait": self._wait_on_a_stream,
            "event_deletion": lambda event: self._marks.pop(event, None),
            "event_synchronization": self._wait_on_the_host,
            "stream_synchronization": lambda handle: self.synchronize(
                self.number_of(handle), "synchronize a stream"
            ),
            "device_synchronization": lambda: self.synchronize(None, "synchronize the device"),
        }
        for name, callback in callbacks.items():
            getattr(_npu_trace, f"register_callback_for_npu_{name}")(callback, name)
        torch_npu._C._activate_npu_trace(0)

    def _mark(self, event: int, handle: int) -> None:
        stream = self.number_of(handle)
        self._marks[event] = stream, self._given[stream]

    def _wait_on_a_stream(self, event: int, handle: int) -> None:
        stream = self.number_of(handle)
        source, position = self._marks.get(event, (stream, 0))
        if source != stream:
            self.launch(Wait(stream, source, self._given[source] - position))

    def _wait_on_the_host(self, event: int) -> None:
        if event in self._marks:
            source, position = self._marks[event]
            back = self._given[source] - position
            self.events.append(HostSync(source, back, "synchronize an event", source_line()))
