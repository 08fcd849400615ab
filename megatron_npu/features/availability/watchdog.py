"""A thread that acts when the main one cannot, because it waits for a rank that is gone."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

# Seconds for the step in flight to end by itself. torchrun kills 30 seconds after its SIGTERM.
GRACE = 3.0
_TICK = 0.2


class Watchdog:
    """`dump` runs on SIGTERM and after `stall` seconds without a step."""

    def __init__(self, dump: Callable[[], None], stall: float) -> None:
        self._dump, self._stall = dump, stall
        self._last_step, self._is_running = time.monotonic(), True
        self.is_terminating = False
        # Python's handlers wait for the main thread, but the signal's number reaches this pipe.
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._handler = signal.signal(signal.SIGTERM, self._on_sigterm)
        self._wakeup = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=self._release_signals)
        device = torch.cuda.current_device()
        self._thread = threading.Thread(target=self._watch, args=(device,), daemon=True)
        self._thread.start()

    def between_steps(self) -> None:
        self._last_step = time.monotonic()
        if self.is_terminating:
            self._terminate()

    def stop(self) -> None:
        self._release_signals()
        self._thread.join()
        os.close(self._reader)
        os.close(self._writer)

    def _release_signals(self) -> None:
        """In a forked worker too, whose SIGTERM is none of ours."""
        if self._is_running:
            self._is_running = False
            signal.set_wakeup_fd(self._wakeup)
            signal.signal(signal.SIGTERM, self._handler)

    def _on_sigterm(self, *details: Any) -> None:
        self.is_terminating = True
        # The loader's workers got it too, and torch would report that in the middle of an update.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def _watch(self, device: int) -> None:
        torch.cuda.set_device(device)
        while self._is_running:
            is_ready = select.select([self._reader], [], [], _TICK)[0]
            if is_ready and signal.SIGTERM in os.read(self._reader, 256):
                self.is_terminating = True
                time.sleep(GRACE)
                self._terminate()
            # HCCL's own watchdog ends the process at the timeout, with no exception to catch.
            if time.monotonic() - self._last_step > self._stall:
                self._last_step = time.monotonic()
                self._dump()

    def _terminate(self) -> None:
        self._dump()
        os._exit(128 + signal.SIGTERM)
