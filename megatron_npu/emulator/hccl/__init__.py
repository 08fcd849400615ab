"""A stand-in for the HCCL library, under torch_npu's own ProcessGroupHCCL.

Each call runs on its stream, and ends only when the other ranks have made theirs. So a program that
would deadlock on hardware deadlocks here.
"""

import atexit

from megatron_npu.emulator import runtime
from megatron_npu.emulator.hccl import communicator


def install() -> None:
    from megatron_npu.emulator.hccl import interface  # noqa: F401  which registers its functions

    atexit.register(_abandon_unfinished_calls)


def _abandon_unfinished_calls() -> None:
    """torch_npu synchronises the device at exit, when our threads no longer run."""
    communicator.suspend_all()
    runtime.forget_errors()
