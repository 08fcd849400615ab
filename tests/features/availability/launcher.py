"""torchrun, with ranks that fork from a process which has imported Megatron, to restart fast."""

import os
import signal
import sys

from torch.distributed import run

if __name__ == "__main__":
    import tests.features.availability.victim  # noqa: F401

    os.setpgrp()
    try:
        run.main(["--start-method=fork", "--run-path", *sys.argv[1:]])
    finally:  # torchrun ends a rank's children only if it did not fork the rank
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(os.getpid(), signal.SIGTERM)
