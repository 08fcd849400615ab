"""Sort a rank's memory by what holds it."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from megatron_npu.emulator.hccl.communicator import COMMUNICATORS
from megatron_npu.ops import flat


class State(NamedTuple):
    """The bytes of the device that hold a model's state at one moment."""

    weights: int
    gradients: int
    optimizer: int  # its moments, and the fp32 copies of 16-bit weights


def state_of(chunks: list[Any], optimizer: Any) -> State:
    """Count each storage once, under the first of the three that uses it."""
    parameters = [parameter for chunk in chunks for parameter in chunk.parameters()]
    updated, moments = list[Tensor](), list[Any]()
    for inner in _inner_optimizers(optimizer):
        updated += [parameter for group in inner.param_groups for parameter in group["params"]]
        moments += tree_leaves(list(inner.state.values()))
    gradients = [
        getattr(parameter, name, None)
        for parameter in (*parameters, *updated)
        for name in ("main_grad", "grad")
    ]
    seen: set[int] = set()
    return State(*(_new_bytes(each, seen) for each in (parameters, gradients, updated + moments)))


def _inner_optimizers(optimizer: Any) -> Iterator[Any]:
    for link in getattr(optimizer, "chained_optimizers", [optimizer]):
        if link.optimizer is not None:  # a stage may train nothing
            yield link.optimizer


def _new_bytes(tensors: Iterable[Any], seen: set[int]) -> int:
    on_device = (flat.local(x) for x in tensors if isinstance(x, Tensor) and x.device.type == "npu")
    sizes = {each.data_ptr(): each.nbytes() for each in (x.untyped_storage() for x in on_device)}
    new = sizes.keys() - seen
    seen |= new
    return sum(sizes[address] for address in new)


def hccl_bytes() -> int:
    """Return the size of HCCL's buffers, which lie outside PyTorch's allocator."""
    alive = (each for each in COMMUNICATORS.values() if not each.is_destroyed)
    return sum(each.held_megabytes for each in alive) * 2**20


def pinned_bytes() -> int:
    """Return the most pinned memory that the host's allocator has held."""
    return torch.get_device_module("npu").host_memory_stats().get("allocated_bytes.peak", 0)
