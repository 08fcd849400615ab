"""Run functions in forks of this process, and stop them before they exhaust the machine.

A fork has torch and Megatron imported already. `multiprocessing` would not do, because torch_npu
refuses its children the device, which only a real driver has a reason for.
"""

import contextlib
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

import psutil

from megatron_npu.errors import MegatronNpuError, SetupError
from megatron_npu.log import size_text

Result = TypeVar("Result")

_FOR_EACH_FORK = 3 * 2**29  # the bytes that we allow for, in choosing how many run at once
_WATCH_INTERVAL = 0.02  # seconds, in which a process can fill about 100 MB
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_FRAMES_SHOWN = 16
_LOG_SHOWN = 2000  # characters


class RehearsalError(MegatronNpuError, RuntimeError):
    """The job has failed in its rehearsal."""


def run_forked(tasks: Mapping[str, Callable[[], Result]], host_memory: int) -> list[Result]:
    """Return each task's result. A task's key names it in errors, and its output is not shown.

    All processes together may hold `host_memory` bytes, or less if the machine has less to spare.
    """
    limit = min(host_memory, _resident([]) + _free_memory() * 3 // 4)
    at_once = max(min(len(os.sched_getaffinity(0)), limit // _FOR_EACH_FORK), 1)
    waiting, running, results = list(tasks), list[_Fork[Result]](), {}
    with _exiting_on_sigterm(), tempfile.TemporaryDirectory("-rehearsal") as folder:
        try:
            while waiting or running:
                while waiting and len(running) < at_once:
                    name = waiting.pop(0)
                    running.append(_Fork(name, tasks[name], Path(tempfile.mkdtemp(dir=folder))))
                time.sleep(_WATCH_INTERVAL)
                _require_room(running, limit, is_the_users=limit == host_memory)
                for fork in [each for each in running if each.has_ended()]:
                    running.remove(fork)
                    results[fork.name] = fork.result()
        finally:
            for fork in running:
                fork.kill()
    return [results[name] for name in tasks]


@contextlib.contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Have `kill` unwind this process as Ctrl-C does, so that no fork outlives it."""
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


class _Fork(Generic[Result]):
    def __init__(self, name: str, task: Callable[[], Result], folder: Path) -> None:
        self.name = name
        self._log, self._outcome = folder / "log", folder / "outcome"
        self._status: int | None = None
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                tempfile.tempdir = str(folder)
                self._outcome.write_bytes(pickle.dumps(self._run(task)))
                os._exit(0)  # the job's exit handlers would wait for its imagined peers
            finally:
                os._exit(1)

    def _run(self, task: Callable[[], Result]) -> Any:
        with self._log.open("w") as log:
            for descriptor in (1, 2):
                os.dup2(log.fileno(), descriptor)
        try:
            return task()
        except MegatronNpuError as error:
            return error
        except SystemExit:  # as from argparse, which has printed the cause
            sys.stderr.flush()
            printed = self._log.read_text(errors="replace")
            cause = printed.rpartition(": error: ")[2][-_LOG_SHOWN:]
            return RehearsalError(cause.strip() or f"{self.name} has exited early.")
        except Exception:
            return RehearsalError(
                f"{self.name} has failed:\n{traceback.format_exc(-_FRAMES_SHOWN)}"
            )

    def has_ended(self) -> bool:
        if self._status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status is not None

    def kill(self) -> None:
        if not self.has_ended():
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)

    def result(self) -> Result:
        if self._status:
            log = self._log.read_text(errors="replace")[-_LOG_SHOWN:]
            raise RehearsalError(f"{self.name} has died with status {self._status}:\n{log}")
        outcome = pickle.loads(self._outcome.read_bytes())  # which our own fork has written
        if isinstance(outcome, MegatronNpuError):
            raise outcome
        return outcome


def _require_room(running: Iterable[_Fork[Any]], limit: int, is_the_users: bool) -> None:
    if _resident(running) > limit:
        remedy = "Raise --host-memory" if is_the_users else "Free some of this machine's memory"
        raise SetupError(
            f"The rehearsal was stopped, because it held more than {size_text(limit)} of this "
            f"machine's memory. {remedy}. Each process takes about 1 GiB, and what the job keeps "
            f"on its hosts is real here, such as a dense attention mask."
        )


def _free_memory() -> int:
    """Return the bytes that the machine has to spare, within our container's limit."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # the file says "max" for no limit
        free = min(free, int(_CONTAINER_LIMIT.read_text()) - _resident([]))
    return free


def _resident(forks: Iterable[_Fork[Any]]) -> int:
    """The libraries count once. What a fork shares with us beside them counts again."""
    total = psutil.Process().memory_info().rss
    for fork in forks:
        with contextlib.suppress(psutil.NoSuchProcess):
            info = psutil.Process(fork.pid).memory_info()
            total += info.rss - info.shared
    return total
