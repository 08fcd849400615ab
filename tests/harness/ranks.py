"""A pool of ranks under torchrun that stays alive between calls, because starting one is slow."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Listener, wait
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
TIMEOUT = 180


def torchrun(ranks):
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        *rendezvous.split(),
    ]


def end(process):
    """Kill a process that we started, and its descendants."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class RankError(Exception):
    """The traceback of a rank."""


class Ranks:
    """`setup` names the function, as "module:name", that each rank calls before any other."""

    def __init__(self, size, setup, environment=None):
        self.size, self._setup, self._environment = size, setup, environment or {}
        self._process = None

    def call(self, function, *args):
        """Return rank 0's result of `function(*args)`. `function` may be "module:name"."""
        return self.call_all(function, *args)[0]

    def call_all(self, function, *args):
        if self._process is None:
            self._start()
        if callable(function):
            function = f"{function.__module__}:{function.__name__}"
        try:
            for connection in self._connections:
                connection.send((function, args))
            return self._collect()
        except BaseException as error:
            if self.size > 1 or not isinstance(error, RankError):
                self.close()  # the others may be stuck in a collective
            raise

    def close(self):
        if self._process is not None:
            end(self._process)
            self._listener.close()
            self._folder.cleanup()
            self._process = None

    def _start(self):
        self._folder = tempfile.TemporaryDirectory(prefix="ranks")
        self._log = Path(self._folder.name, "log")
        self._listener = Listener(os.path.join(self._folder.name, "socket"), backlog=self.size)
        command = [
            *torchrun(self.size),
            "-m",
            "tests.harness.worker",
            self._listener.address,
            self._setup,
        ]
        environment = {
            **os.environ,
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # only the ranks need torch_npu
            **self._environment,
        }
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=log, stderr=log
            )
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
                    self._process.wait(TIMEOUT)
                    raise RuntimeError(f"A rank died:\n{self._log.read_text()[-6000:]}") from None
                if failed:
                    raise RankError(f"Rank {rank}:\n{results[rank]}")
                pending.remove(connection)
        return [results[rank] for rank in range(self.size)]

    def _wait(self, objects):
        deadline = time.monotonic() + TIMEOUT
        while not (ready := wait(objects, timeout=0.5)):
            if self._process.poll() is not None or time.monotonic() > deadline:
                log = self._log.read_text()[-6000:]
                self.close()
                raise RankError(f"The ranks died or hang:\n{log}")
        return ready


def stock_ranks(size=1, **environment):
    """Stock Megatron on the CPU, whatever backend the caller is on."""
    cpu = {
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "CUDA_VISIBLE_DEVICES": "",
        "RANKS_BACKEND": "gloo",
    }
    path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    cpu["PYTHONPATH"] = os.pathsep.join(p for p in path if not p.endswith("emulator/site"))
    return Ranks(size, "tests.harness.stock:install", cpu | environment)


def adapted_ranks(size, **environment):
    return Ranks(size, "megatron_npu:exec_adaptation", environment)
