"""Count what a program asks of the device: operations, and host syncs, here called waits.

An operation is an aten or `npu::` operator that touches the device, other than a view or an
allocation. Neither count depends on a device's speed, so both hold for an NPU.
"""

import collections
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from megatron_npu.emulator import operator_facts as facts
from megatron_npu.emulator.kernels.registration import named_arguments
from megatron_npu.emulator.source import source_line


@dataclass
class Counts:
    operations: collections.Counter[str] = field(default_factory=collections.Counter)
    # The host syncs, by cause and source line.
    waits: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)
    # The operations that run on the AI CPU, by name with dtype and source line.
    on_ai_cpu: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)

    def __sub__(self, earlier: "Counts") -> "Counts":
        return Counts(
            self.operations - earlier.operations,
            self.waits - earlier.waits,
            self.on_ai_cpu - earlier.on_ai_cpu,
        )


class Tally(TorchDispatchMode):
    """Counts in the thread that enters it, and in that thread's backward passes."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()
        _count_synchronisation()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if facts.decomposes(op):
            with self:
                return op.decompose(*args, **kwargs)
        if facts.is_custom(op, args, kwargs):  # which counts as its contents
            with self:
                return op.redispatch(facts.ON_THE_DEVICE, *args, **kwargs)
        result = op(*args, **kwargs)
        name = facts.name_of(op)
        if name == "barrier" and facts.is_on_device(args[0]):  # HCCL's synchronises the device
            self.counts.waits[name, source_line()] += 1
        if facts.is_new_from_python(op, result):
            self.counts.waits["copy to the device", source_line()] += 1
        is_work = op.namespace in ("aten", "npu") and facts.touches_data(op)
        if is_work and any(map(facts.is_on_device, tree_leaves((args, kwargs, result)))):
            given = named_arguments(op, args, kwargs)
            self.counts.operations[name] += facts.launches(op, args)
            if cause := facts.sync_cause(op, given, result):
                self.counts.waits[cause, source_line()] += 1
            if dtype := facts.ai_cpu_dtype(op, given, result):
                self.counts.on_ai_cpu[f"{name} in {dtype}", source_line()] += 1
        return result


@functools.cache
def _count_synchronisation() -> None:
    import torch_npu

    for owner, name, cause in (
        (torch_npu._C, "_npu_synchronize", "synchronize the device"),
        (torch._C, "_accelerator_synchronizeDevice", "synchronize the device"),
        (torch_npu.npu.Stream, "synchronize", "synchronize a stream"),
        (torch_npu.npu.Event, "synchronize", "synchronize an event"),
    ):
        setattr(owner, name, _counted(getattr(owner, name), cause))


def _counted(synchronize: Callable[..., Any], cause: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        for mode in _get_current_dispatch_mode_stack():
            if isinstance(mode, Tally):
                mode.counts.waits[cause, source_line()] += 1
        return synchronize(*args, **kwargs)

    return call
