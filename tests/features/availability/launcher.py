"""torchrun, with ranks that fork from a process which has imported Megatron, to restart fast."""

import multiprocessing.util
import os
import signal
import sys

from torch.distributed import run

if __name__ == "__main__":
    import tests.features.availability.victim  # noqa: F401

    # torch_npu would refuse its device to a fork. The emulator's is host memory, and survives one.
    multiprocessing.util._afterfork_registry.clear()
    os.setpgrp()
    try:
        run.main(["--start-method=fork", "--run-path", *sys.argv[1:]])
    finally:  # torchrun ends a rank's children only if it did not fork the rank
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(os.getpid(), signal.SIGTERM)
