"""Uncorrectable memory errors, and the calls with which torch_npu recovers from one."""

import contextlib
import datetime
import os
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_npu.backends.redirect import assign, returning
from megatron_npu.emulator.environment import MEMORY_ERROR_VARIABLE
from megatron_npu.emulator.kernels.registration import host

_is_stopped = False
_collectives = 0  # how many this process has started


def memory_error(*tensors: Tensor) -> NoReturn:
    """Ruin these tensors, and raise as torch_npu does."""
    for tensor in tensors:
        host(tensor.detach()).fill_(torch.nan if tensor.is_floating_point() else 1)
    raise RuntimeError("UCE ERROR. (injected by the emulator)")


def before_collective(operand: Tensor) -> None:
    """Raise if the device is stopped, or if `--memory-error` names this collective."""
    global _collectives
    if _is_stopped:
        raise RuntimeError("FORCE STOP.")
    _collectives += 1
    is_due = os.environ.get(MEMORY_ERROR_VARIABLE) == f"{os.environ.get('RANK', 0)}:{_collectives}"
    if is_due and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
        memory_error(operand)


class Link:
    """A communicator's connections. Gloo cannot abort, so they are broken and made anew."""

    def __init__(self, options: Any) -> None:
        self._store, self._generation = options.store, 0
        self._place = options.group_rank, options.group_size, options.timeout
        self.connect()

    def connect(self) -> None:
        """Connect to the group's other ranks, under keys that no earlier connection has used."""
        store = dist.PrefixStore(str(self._generation), self._store)
        self.gloo: Any = dist.ProcessGroupGloo(store, *self._place)
        self._generation += 1
        # Reaches the same connections with CPU tensors.
        self.host_group = dist.ProcessGroup(dist.HashStore(), *self._place[:2])
        kind = dist.ProcessGroup.BackendType.GLOO
        self.host_group._register_backend(torch.device("cpu"), kind, self.gloo)
        self.host_group._set_default_backend(kind)

    def disconnect(self) -> None:
        """Close the connections.

        Gloo has no call for that, but does it when a receive times out.
        """
        rank, size, _ = self._place
        for peer in set(range(size)) - {rank}:
            with contextlib.suppress(RuntimeError):
                self.gloo.recv([torch.empty(1)], peer, 2**20).wait(
                    datetime.timedelta(milliseconds=1)
                )


LINKS: dict[Any, Link] = {}


def _stop_device(device: int) -> int:
    global _is_stopped
    _is_stopped = True
    for link in list(LINKS.values()):
        link.disconnect()
    return 0


def _restart_device(device: int) -> None:
    global _is_stopped
    _is_stopped = False


def install() -> None:
    """Put our stand-ins behind torch_npu's calls that stop, restart and resume a device."""
    import torch_npu

    assign(torch_npu._C, _npu_stopDevice=_stop_device, _npu_restart_device=_restart_device)
    assign(
        dist.ProcessGroupGloo,
        set_watchdog_status=returning(None),
        clear_workmeta_list=returning(None),
        resume_hccl_comm=lambda backend, device: LINKS[backend].connect(),
    )
