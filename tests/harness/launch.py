"""Start the ranks of a job: under torchrun, or much faster as forks with torchrun's variables."""

import contextlib
import functools
import importlib
import importlib.util
import multiprocessing.spawn
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import megatron_npu
from tests.harness.forkserver import ROOT, ForkServer
from tests.harness.parsing import cache_help_texts

RANK_VARIABLES = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # the adaptation imports torch_npu where it is needed
}
# What most ranks import sooner or later, and takes long.
_PRELOADED = (
    "pytest",
    "hypothesis.strategies",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "tests.harness.workload",
)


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
    if process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(process.pid)
            for member in [*parent.children(recursive=True), parent]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
    process.wait()


def start_fresh(arguments, environment, cwd, stdout, stderr):
    """Like `ForkServer.start`, in a new interpreter."""
    with open(stdout, "a") as output, open(stderr, "a") as errors:
        command = [sys.executable, *arguments]
        return subprocess.Popen(command, env=environment, cwd=cwd, stdout=output, stderr=errors)


def can_fork():
    """A real device's driver does not survive a fork."""
    adaptation = megatron_npu.exec_adaptation()
    return adaptation.backend == "cpu" or adaptation.emulated


def start_adapted(*arguments):
    """Start a program in a process that has adapted Megatron already, where that is safe."""
    return _adapted_server().start(*arguments) if can_fork() else start_fresh(*arguments)


@functools.cache
def _adapted_server():
    return ForkServer(f"{__name__}:preload_adapted", os.environ | RANK_VARIABLES)


def preload_adapted():
    megatron_npu.exec_adaptation()
    for module in _PRELOADED:
        importlib.import_module(module)
    if importlib.util.find_spec("megatron.training"):
        importlib.import_module("megatron.training")
        cache_help_texts()
    _spare_managers_the_script()


def _spare_managers_the_script():
    """Before 0.20 a save spawns a manager of one queue, which would import the whole script again.

    The tests that start torchrun afresh still pay for that, as users do.
    """
    prepare = multiprocessing.spawn.get_preparation_data

    def without_the_script(name):
        data = prepare(name)
        if name.startswith("SyncManager"):
            return {key: value for key, value in data.items() if not key.startswith("init_main")}
        return data

    multiprocessing.spawn.get_preparation_data = without_the_script


class Launch:
    """The ranks of `python ARGUMENTS` on one node, as torchrun would start them."""

    def __init__(self, size, arguments, environment, start=start_adapted, cwd=ROOT):
        self._folder = tempfile.TemporaryDirectory(prefix="launch")
        self._outputs = [os.path.join(self._folder.name, name) for name in ("stdout", "stderr")]
        self._store = _store()
        shared = {
            "GROUP_RANK": "0",
            "LOCAL_WORLD_SIZE": str(size),
            "WORLD_SIZE": str(size),
            "MASTER_ADDR": self._store.host,
            "MASTER_PORT": str(self._store.port),
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        self._ranks = []
        for rank in map(str, range(size)):
            variables = environment | shared | {"RANK": rank, "LOCAL_RANK": rank}
            self._ranks.append(start([*map(str, arguments)], variables, cwd, *self._outputs))

    def statuses(self):
        """Each rank's exit status: None while it runs, and minus the signal that killed it."""
        return [rank.poll() for rank in self._ranks]

    def wait(self, timeout):
        """Return the first status that is not 0, or 0 once all ranks have ended well."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            statuses = self.statuses()
            if any(statuses) or None not in statuses:
                return next(filter(None, statuses), 0)
            time.sleep(0.02)
        raise TimeoutError("The ranks hang:\n" + "\n".join(text[-4000:] for text in self.output()))

    def output(self):
        """What all ranks have written to stdout, and to stderr."""
        return [Path(path).read_text() if os.path.exists(path) else "" for path in self._outputs]

    def close(self):
        for rank in self._ranks:
            end(rank)
        self._folder.cleanup()


def _store():
    """The store in which the ranks meet. It listens on the loopback alone."""
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    how = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    return TCPStore(host, port, use_libuv=False, **how)  # which in torch 2.7 takes no socket
