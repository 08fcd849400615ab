"""Connect a detector to torch_npu's streams and allocator, to HCCL, and to every thread."""

import atexit
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_npu.emulator import runtime
from megatron_npu.emulator.hccl.communicator import OBSERVERS
from megatron_npu.emulator.races import hangs
from megatron_npu.emulator.races.clocks import Clocks
from megatron_npu.emulator.races.detector import Detector
from megatron_npu.emulator.races.operators import Operators


@functools.cache
def install() -> None:
    """Watch this process from now on. That cannot be undone."""
    detector = Detector()
    OBSERVERS.append(detector.collective)
    _follow_streams_and_memory(detector)
    _follow_queries(detector.history.clocks)
    _follow_host_reads(detector)
    _follow_operators(detector)
    _follow_default_groups()


def _follow_streams_and_memory(detector: Detector) -> None:
    import torch_npu
    from torch_npu.utils import _npu_trace

    history, clocks = detector.history, detector.history.clocks
    callbacks: dict[str, Callable[..., None]] = {
        "memory_allocation": history.allocate,
        "memory_deallocation": history.free,
        "record_stream": history.record_stream,
        "erase_stream": history.erase_stream,
        "event_record": clocks.record_event,
        "event_wait": clocks.wait_for_event,
        "event_deletion": clocks.delete_event,
        "event_synchronization": clocks.synchronize_event,
        "stream_synchronization": clocks.synchronize_stream,
        "device_synchronization": clocks.synchronize_device,
    }
    for name, callback in callbacks.items():
        getattr(_npu_trace, f"register_callback_for_npu_{name}")(callback, name)
    torch_npu._C._activate_npu_trace(0)
    restart = torch_npu._C._npu_restart_device

    def restart_idle(device: int) -> None:
        restart(device)
        clocks.synchronize_device()  # stopping the device has ended all of its work

    torch_npu._C._npu_restart_device = restart_idle


def _follow_queries(clocks: Clocks) -> None:
    """A program that has seen work finish may rely on that. The allocator's queries don't count."""
    npu = torch.get_device_module("npu")

    def of_an_event(query: Callable[[Any], bool]) -> Callable[[Any], bool]:
        def call(self: Any) -> bool:
            runtime.take_queried_event()
            if is_complete := query(self):
                clocks.synchronize_event(runtime.take_queried_event())
            return is_complete

        return call

    def of_a_stream(self: Any, query: Callable[[Any], bool] = npu.Stream.query) -> bool:
        if is_complete := query(self):
            clocks.synchronize_stream(self.npu_stream)
        return is_complete

    npu.Event.query, npu.Stream.query = of_an_event(npu.Event.query), of_a_stream
    work: Any = dist.Work
    work.is_completed = of_an_event(work.is_completed)


def _follow_host_reads(detector: Detector) -> None:
    """These read a host tensor without calling an operator."""

    def observed(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Tensor, *args: Any, **kwargs: Any) -> Any:
            if type(self) is Tensor and self.is_cpu and self.layout == torch.strided:
                detector.host(name, [(self, False)] if self.numel() else [])
            return method(self, *args, **kwargs)

        return call

    for method, name in (("tolist", "tolist"), ("numpy", "numpy"), ("__reduce_ex__", "pickling")):
        setattr(Tensor, method, observed(name, getattr(Tensor, method)))


def _follow_default_groups() -> None:
    """A rank that never takes part in a collective must still say when it has finished."""
    c10d: Any = dist.distributed_c10d
    update = c10d._update_default_pg

    def update_and_watch(group: dist.ProcessGroup | None) -> None:
        update(group)
        hangs.watch()

    c10d._update_default_pg = update_and_watch


def _follow_operators(detector: Detector) -> None:
    """A dispatch mode holds for one thread, and for the backward passes that it starts."""
    thread: Any = threading.Thread
    bootstrap = thread._bootstrap_inner

    def bootstrap_watched(self: threading.Thread) -> None:
        if self.name == runtime.THREAD_NAME:
            return bootstrap(self)
        with Operators(detector):
            return bootstrap(self)

    thread._bootstrap_inner = bootstrap_watched
    mode = Operators(detector).__enter__()
    if threading.current_thread() is threading.main_thread():  # on which the exit handlers run
        atexit.register(mode.__exit__, None, None, None)
