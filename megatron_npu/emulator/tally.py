"""Count what a program asks of the device: operations, and host syncs, here called waits.

An operation is an aten or `npu::` operator that touches the device, other than a view or an
allocation. Neither count depends on a device's speed, so both hold for an NPU.
"""

import collections
import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from megatron_npu.emulator.kernels.registration import NEED_NO_CANN, named_arguments

_TENSORS_PER_FOREACH = 24
_ONLY_MEMORY = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_", "set_"),
    *("_unsafe_view", "is_pinned", "is_set_to", "record_stream", "is_same_size"),
    *NEED_NO_CANN,
}
# The host needs their value, or the size of their result.
_ALWAYS_WAIT = {
    *("_local_scalar_dense", "equal", "allclose", "bincount", "masked_select", "nonzero"),
    *("_unique", "_unique2", "unique_consecutive", "unique_dim"),
}
_NOT_THE_CALLER = ("torch.", "torch_npu.", "megatron_npu.emulator.", "megatron_npu.backends.")
_HAS_A_DEVICE_FORM = (
    "PrivateUse1",
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)


@dataclass
class Counts:
    """The operations by name, and the host syncs."""

    operations: collections.Counter[str] = field(default_factory=collections.Counter)
    # By cause and source line.
    waits: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)

    def __sub__(self, earlier: "Counts") -> "Counts":
        return Counts(self.operations - earlier.operations, self.waits - earlier.waits)


class Tally(TorchDispatchMode):
    """Counts in the thread that enters it, and in that thread's backward passes."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()
        _count_synchronisation()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _decomposes(op):  # which autograd has done already, except in inference mode
            with self:
                return op.decompose(*args, **(kwargs or {}))
        result = op(*args, **(kwargs or {}))
        name = op._schema.name.partition("::")[2]
        if name == "barrier" and _is_on_device(args[0]):  # HCCL's synchronises the device
            self.counts.waits[name, _source_line()] += 1
        if op.namespace not in ("aten", "npu") or _is_view(op) or name in _ONLY_MEMORY:
            return result
        if any(map(_is_on_device, tree_leaves((args, kwargs, result)))):
            self.counts.operations[name] += _launches(name, args)
            if cause := _wait(op, name, named_arguments(op, args, kwargs or {}), result):
                self.counts.waits[cause, _source_line()] += 1
        return result


def _is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type == "npu"


def _is_view(op: OpOverload) -> bool:
    return op.is_view or torch.Tag.inplace_view in op.tags


def _launches(name: str, args: Any) -> int:
    """Return how many kernels an NPU launches for one call of an operator."""
    if name == "_fused_adamw_":
        return len(args[0])
    is_foreach = name.startswith("_foreach_")
    return math.ceil(len(args[0]) / _TENSORS_PER_FOREACH) if is_foreach else 1


def _wait(op: OpOverload, name: str, given: dict[str, Any], result: Any) -> str | None:
    """Return why this call is a host sync on an NPU, or None if it is not."""
    if name in ("_to_copy", "copy_") and result.is_cpu:
        return "copy to the host"
    if name in _ALWAYS_WAIT:
        return "item" if name == "_local_scalar_dense" else name
    if "index" in name and isinstance(given.get("indices"), list):
        masks = (i is not None and i.dtype in (torch.bool, torch.uint8) for i in given["indices"])
        return "index by a mask" if any(masks) else None
    if name == "repeat_interleave" and isinstance(given["repeats"], Tensor):
        return name
    if name == "histc" and given.get("min", 0) == given.get("max", 0):
        return name
    return None if _runs_on_device(op) else f"{name} on the CPU"


@functools.cache
def _decomposes(op: OpOverload) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    is_aten = op.namespace == "aten" and torch._C._dispatch_has_kernel(op.name())
    return is_aten and has_kernel("CompositeImplicitAutograd") and not has_kernel("PrivateUse1")


@functools.cache
def _runs_on_device(op: OpOverload) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return any(has_kernel(op.name(), key) for key in _HAS_A_DEVICE_FORM)


def _source_line() -> str:
    frame: Any = sys._getframe()
    while frame and f"{frame.f_globals.get('__name__')}.".startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "autograd"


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
                mode.counts.waits[cause, _source_line()] += 1
        return synchronize(*args, **kwargs)

    return call
