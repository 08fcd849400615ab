"""Uncorrectable memory errors, and the calls with which torch_npu recovers from one."""

import ctypes
import os
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from megatron_npu.emulator import runtime
from megatron_npu.emulator.environment import MEMORY_ERROR_VARIABLE
from megatron_npu.emulator.hccl.communicator import Communicator, suspend_all
from megatron_npu.emulator.kernels.registration import host
from megatron_npu.emulator.runtime import MEMORY_ERROR, Address, Count, DeviceError, implements

_collectives = 0  # how many this process has started
_bad_bytes: list[tuple[int, int]] = []  # the address and the length of what is not yet repaired


def memory_error(*tensors: Tensor) -> NoReturn:
    """Ruin these tensors, and have torch_npu raise its error for the first one's address."""
    for tensor in tensors:
        host(tensor).fill_(torch.nan if tensor.is_floating_point() else 1)
    stream = torch.get_device_module("npu").current_stream()
    runtime.enqueue(stream.npu_stream, lambda: _fail_at(tensors[0].data_ptr()))
    stream.synchronize()
    raise AssertionError("torch_npu has ignored a memory error.")


def _fail_at(address: int) -> NoReturn:
    _bad_bytes[:] = [(address, 1)]
    raise DeviceError("A memory error, injected by the emulator.", MEMORY_ERROR)


def before_collective(group: Communicator, operands: Sequence[memoryview]) -> None:
    """Raise if the device is stopped, or if `--memory-error` names this collective."""
    global _collectives
    group.require_running()
    _collectives += 1
    is_due = os.environ.get(MEMORY_ERROR_VARIABLE) == f"{os.environ.get('RANK', 0)}:{_collectives}"
    if is_due and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
        operand = max(operands, key=len)
        operand[:] = b"\xff" * len(operand)  # which is NaN in every floating-point type
        _fail_at(runtime.address_of(operand))


@implements("aclrtDeviceTaskAbort")
def _stop_device() -> None:
    suspend_all()


@implements("aclrtGetMemUceInfo")
def _describe_errors(device: runtime.Number, errors: Address, room: Count, count: Address) -> None:
    ctypes.c_size_t.from_address(count).value = len(_bad_bytes)
    if _bad_bytes:
        (ctypes.c_size_t * 2).from_address(errors)[:] = list(_bad_bytes[0])


@implements("aclrtMemUceRepair")
def _repair() -> None:
    _bad_bytes.clear()
