"""What an operator costs on an NPU beside its kernel: host syncs, and the slow AI CPU."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from megatron_npu.emulator.kernels.registration import NEED_NO_CANN

# Where CANN lacks a kernel for it, it reads each index on the host. So no program may rely on that.
ON_SOME_CANN = "index_fill"

# With this a dispatch mode sees what an operator launches inside.
ON_THE_DEVICE = torch.DispatchKeySet(torch.DispatchKey.PrivateUse1)
READS_ONLY_THE_SHAPE = {
    *("zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("new_zeros", "new_ones", "new_full"),
}

_TENSORS_PER_FOREACH = 24
_ONLY_MEMORY = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_", "set_"),
    *("_unsafe_view", "is_pinned", "is_set_to", "record_stream", "is_same_size"),
    *NEED_NO_CANN,
}
# The host needs their value, or the size of their result.
_ALWAYS_SYNC = {
    *("_local_scalar_dense", "equal", "allclose", "bincount", "masked_select", "nonzero"),
    *("_unique", "_unique2", "unique_consecutive", "unique_dim"),
}
_ON_THE_AI_CPU = {
    **dict.fromkeys(("scatter", "scatter_add", "index_add", "cumsum"), (torch.int64,)),
    **dict.fromkeys(("sort", "argsort"), (torch.int32, torch.int64)),
}
_HAS_A_DEVICE_FORM = (
    "PrivateUse1",
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)


def name_of(op: OpOverload) -> str:
    return op._schema.name.partition("::")[2]


def is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type == "npu"


@functools.cache
def touches_data(op: OpOverload) -> bool:
    """Whether an operator is more than a view or an allocation."""
    return not (op.is_view or torch.Tag.inplace_view in op.tags or name_of(op) in _ONLY_MEMORY)


@functools.cache
def decomposes(op: OpOverload) -> bool:
    """Whether an operator is made of others. Autograd has split it, except in inference mode."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    is_aten = op.namespace == "aten" and torch._C._dispatch_has_kernel(op.name())
    return is_aten and has_kernel("CompositeImplicitAutograd") and not has_kernel("PrivateUse1")


def is_custom(op: OpOverload, args: Any, kwargs: Any) -> bool:
    """Whether a call on the device is of a library's own operator, such as one of FSDP's."""
    is_known = op.namespace in ("aten", "npu", "npu_emulator", "c10d")
    return not is_known and any(map(is_on_device, tree_leaves((args, kwargs))))


def launches(op: OpOverload, args: Any) -> int:
    """Return how many kernels an NPU launches for one call of an operator."""
    name = name_of(op)
    if name == "_fused_adamw_":
        return len(args[0])
    is_foreach = name.startswith("_foreach_")
    return math.ceil(len(args[0]) / _TENSORS_PER_FOREACH) if is_foreach else 1


def is_new_from_python(op: OpOverload, result: Any) -> bool:
    """Whether this is the only trace of `torch.tensor`'s blocking copy to the device."""
    return name_of(op) == "lift_fresh" and is_on_device(result) and result.numel() > 0


def is_pinned_copy(op: OpOverload, given: dict[str, Any], result: Any) -> bool:
    """Whether a call copies between host and device while the host goes on."""
    if name_of(op) not in ("_to_copy", "copy_") or not given.get("non_blocking"):
        return False
    on_host = [x for x in (given.get("src", given["self"]), result) if x.is_cpu]
    _initialize_pinned_memory()
    return len(on_host) == 1 and on_host[0].is_pinned()


@functools.cache
def _initialize_pinned_memory() -> None:
    """Until then, `is_pinned` says False of every tensor."""
    torch.empty(1).pin_memory()


def sync_cause(op: OpOverload, given: dict[str, Any], result: Any) -> str | None:
    """Return why a call that touches the device is a host sync on an NPU, or None if it is not."""
    name = name_of(op)
    if name in ("_to_copy", "copy_"):
        return _cause_of_a_copy(op, given, result)
    if name in _ALWAYS_SYNC:
        return "item" if name == "_local_scalar_dense" else name
    if name.removesuffix("_") == ON_SOME_CANN:
        return ON_SOME_CANN
    if "index" in name and isinstance(given.get("indices"), list):
        indices = [index for index in given["indices"] if index is not None]
        if any(index.dtype in (torch.bool, torch.uint8) for index in indices):
            return "index by a mask"
        return "copy to the device" if any(index.is_cpu for index in indices) else None
    if name == "repeat_interleave" and isinstance(given["repeats"], Tensor):
        return name
    if name == "histc" and given.get("min", 0) == given.get("max", 0):
        return name
    return None if _runs_on_device(op) else f"{name} on the CPU"


def syncs_before_its_kernel(op: OpOverload) -> bool:
    """Whether a host sync only prepares this operator, which then runs while the host goes on."""
    return "index" in name_of(op) or name_of(op) in ("bincount", "histc", "repeat_interleave")


def _cause_of_a_copy(op: OpOverload, given: dict[str, Any], result: Tensor) -> str | None:
    source = given.get("src", given["self"])
    if is_pinned_copy(op, given, result):  # if the host waits for it, that is the host sync
        return None
    if result.is_cpu:
        return "copy to the host"
    return "copy to the device" if source.is_cpu and source.numel() else None


def ai_cpu_dtype(op: OpOverload, given: dict[str, Any], result: Any) -> torch.dtype | None:
    """Return the dtype for which Atlas A2 and A3 run this call on their AI CPU, if they do."""
    slow_dtypes = _ON_THE_AI_CPU.get(name_of(op).removesuffix("_"), ())
    data = result if name_of(op) == "cumsum" else given.get("self")
    return data.dtype if isinstance(data, Tensor) and data.dtype in slow_dtypes else None


@functools.cache
def _runs_on_device(op: OpOverload) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return any(has_kernel(op.name(), key) for key in _HAS_A_DEVICE_FORM)
