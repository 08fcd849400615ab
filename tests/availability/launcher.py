"""torchrun, with ranks that fork from a process which has imported Megatron, to restart fast."""

import sys

from torch.distributed import run

if __name__ == "__main__":
    import tests.availability.victim  # noqa: F401

    run.main(["--start-method=fork", "--run-path", *sys.argv[1:]])
