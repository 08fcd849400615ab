"""Vector clocks, which say what work is certain to have finished when a stream gets somewhere.

A clock maps each stream to the number of its launches that are known to be over. All threads share
the host's clock, since we cannot see the locks and queues by which they order themselves.
"""

import collections

Clock = dict[int, int]


def join(clock: Clock, other: Clock) -> None:
    """Let `clock` know all that `other` knows."""
    for stream, time in other.copy().items():
        if clock.get(stream, 0) < time:
            clock[stream] = time


class Clocks:
    def __init__(self) -> None:
        self.host: Clock = {}
        self.streams: dict[int, Clock] = collections.defaultdict(dict)
        self._events: dict[int, Clock] = {}

    def launch(self, stream: int) -> Clock:
        """Count a launch, which comes after all that the host has waited for."""
        clock = self.streams[stream]
        join(clock, self.host)
        clock[stream] = clock.get(stream, 0) + 1
        return clock

    def record_event(self, event: int, stream: int) -> None:
        self._events[event] = self.streams[stream].copy()

    def delete_event(self, event: int) -> None:
        self._events.pop(event, None)

    def wait_for_event(self, event: int, stream: int) -> None:
        join(self.streams[stream], self._events.get(event, {}))

    def synchronize_event(self, event: int) -> None:
        join(self.host, self._events.get(event, {}))

    def synchronize_stream(self, stream: int) -> None:
        join(self.host, self.streams[stream])

    def synchronize_device(self) -> None:
        for stream in list(self.streams):
            self.synchronize_stream(stream)
