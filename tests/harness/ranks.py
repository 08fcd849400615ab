"""A pool of ranks that stays alive between calls, and runs the functions that it is sent."""

import os
import tempfile
import time
from multiprocessing.connection import Listener, wait

from tests.harness.launch import RANK_VARIABLES, Launch, start_adapted, start_fresh

TIMEOUT = 180


class RankError(Exception):
    """The traceback of a rank."""


class RankDiedError(Exception):
    """`statuses` has each rank's exit status, or None for one that was still running."""

    def __init__(self, statuses, log):
        super().__init__(f"A rank died. The exit statuses are {statuses}:\n{log}")
        self.statuses = statuses


class Ranks:
    """`setup` names the function, as "module:name", that each rank calls before any other."""

    def __init__(self, size, setup, environment=None, start=start_fresh):
        self.size, self._setup, self._environment = size, setup, environment or {}
        self._start_rank, self._launch = start, None

    def call(self, function, *args):
        """Return rank 0's result of `function(*args)`. `function` may be "module:name"."""
        return self.call_all(function, *args)[0]

    def call_all(self, function, *args):
        if callable(function):
            function = f"{function.__module__}:{function.__name__}"
        try:
            if self._launch is None:
                self._start()
            for connection in self._connections:
                connection.send((function, args))
            return self._collect()
        except BaseException as error:
            if self.size > 1 or not isinstance(error, RankError):
                self.close()  # the others may be stuck in a collective
            raise

    def close(self):
        if self._launch is not None:
            self._launch.close()
            self._listener.close()
            self._folder.cleanup()
            self._launch = None

    def _start(self):
        self._folder = tempfile.TemporaryDirectory(prefix="ranks")
        self._listener = Listener(os.path.join(self._folder.name, "socket"), backlog=self.size)
        worker = ["-m", "tests.harness.worker", self._listener.address, self._setup]
        environment = os.environ | RANK_VARIABLES | self._environment
        self._launch = Launch(self.size, worker, environment, self._start_rank)
        self._connections = []
        for _ in range(self.size):
            self._wait([self._listener._listener._socket])
            self._connections.append(self._listener.accept())

    def _collect(self):
        results, pending = {}, list(self._connections)
        while pending:
            for connection in self._wait(pending):
                try:
                    rank, failed, results[rank] = connection.recv()
                except (EOFError, ConnectionError):
                    self._report_deaths(within=TIMEOUT)
                    raise
                if failed:
                    # The others' collectives fail when a rank dies, and that is not the cause.
                    self._report_deaths(within=1 if self.size > 1 else 0)
                    raise RankError(f"Rank {rank}:\n{results[rank]}")
                pending.remove(connection)
        return [results[rank] for rank in range(self.size)]

    def _wait(self, objects):
        deadline = time.monotonic() + TIMEOUT
        while not (ready := wait(objects, timeout=0.5)):
            self._report_deaths(within=0)
            if time.monotonic() > deadline:
                raise TimeoutError(f"The ranks hang:\n{self._log()}")
        return ready

    def _report_deaths(self, within):
        """Raise if a rank has ended, or does so within that many seconds."""
        deadline = time.monotonic() + within
        while set(statuses := self._launch.statuses()) == {None}:
            if time.monotonic() >= deadline:
                return
            time.sleep(0.02)
        raise RankDiedError(statuses, self._log())

    def _log(self):
        return "\n".join(text[-4000:] for text in self._launch.output())


def stock_ranks(size=1, **environment):
    """Stock Megatron on the CPU, whatever backend the caller is on."""
    cpu = {"CUDA_VISIBLE_DEVICES": "", "RANKS_BACKEND": "gloo"}
    path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    cpu["PYTHONPATH"] = os.pathsep.join(p for p in path if not p.endswith("emulator/site"))
    return Ranks(size, "tests.harness.stock:install", cpu | environment)


def adapted_ranks(size, **environment):
    """In new interpreters, whose memory is their own and can be measured."""
    return Ranks(size, "megatron_npu:exec_adaptation", environment)


def forked_ranks(size):
    """Adapted ranks that start at once."""
    return Ranks(size, "megatron_npu:exec_adaptation", start=start_adapted)
