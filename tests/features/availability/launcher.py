"""torchrun, with ranks that fork from a process which has imported Megatron, to restart fast."""

import contextlib
import multiprocessing.popen_fork
import multiprocessing.util
import os
import signal
import sys
import threading

from torch.distributed import run
from torch.distributed.elastic.rendezvous import dynamic_rendezvous


def watch_forks_by_their_ids():
    """A fork counts as dead once its pipe closes, which a child that outlives it would prevent."""
    launch = multiprocessing.popen_fork.Popen._launch

    def launch_and_watch(self, process):
        launch(self, process)
        self.sentinel, report = os.pipe()
        threading.Thread(target=report_exit, args=(self.pid, report), daemon=True).start()

    def report_exit(pid, report):
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        os.write(report, b".")

    multiprocessing.popen_fork.Popen._launch = launch_and_watch


def name_of_caller(depth=2):
    """For torchrun's log. Its own way searches all loaded modules, and we have Megatron's too."""
    return sys._getframe(depth).f_code.co_name


if __name__ == "__main__":
    import tests.features.availability.victim  # noqa: F401

    # torch_npu would refuse its device to a fork. The emulator's is host memory, and survives one.
    multiprocessing.util._afterfork_registry.clear()
    watch_forks_by_their_ids()
    dynamic_rendezvous.get_method_name = name_of_caller
    os.setpgrp()
    try:
        run.main(["--start-method=fork", "--run-path", *sys.argv[1:]])
    finally:  # torchrun ends a rank's children only if it did not fork the rank
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(os.getpid(), signal.SIGTERM)
