"""What the collectives compute, over a communicator's exchange of bytes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_npu.emulator.hccl.communicator import Call, Communicator

_LARGE = 2**20  # bytes, from which it pays not to send every rank everything


class Reduction(NamedTuple):
    combine: Callable[[Tensor, Tensor], Tensor]
    dtype: torch.dtype

    def of(self, parts: Sequence[Any]) -> memoryview:
        """Combine in the order of the ranks, so that all get the same bits."""
        if not len(parts[0]):
            return memoryview(b"")
        operands = (torch.frombuffer(part, dtype=self.dtype) for part in parts)
        return functools.reduce(self.combine, operands).view(torch.uint8).numpy().data


def split(memory: memoryview, count: int, unit: int = 1) -> list[memoryview]:
    """Cut memory into `count` parts that are as even as whole units allow."""
    ends = [len(memory) // unit * index // count * unit for index in range(count + 1)]
    return [memory[ends[index] : ends[index + 1]] for index in range(count)]


def all_to_all(
    group: Communicator, call: Call, sent: Sequence[memoryview], wanted: Sequence[memoryview]
) -> None:
    for peer, (part, place) in enumerate(zip(group.exchange(call, sent), wanted, strict=True)):
        if len(part) != len(place):
            group.refuse(
                call._replace(what=f"{call.what} that expects {len(place)} bytes"),
                Call(f"{call.what} that sends it {len(part)} bytes", group.last_lines[peer]),
                peer,
            )
        place[:] = part


def all_gather(group: Communicator, call: Call, sent: memoryview, result: memoryview) -> None:
    all_to_all(group, call, [sent] * group.size, split(result, group.size))


def reduce_scatter(
    group: Communicator, call: Call, sent: memoryview, result: memoryview, reduction: Reduction
) -> None:
    result[:] = reduction.of(group.exchange(call, split(sent, group.size)))


def all_reduce(
    group: Communicator, call: Call, sent: memoryview, result: memoryview, reduction: Reduction
) -> None:
    if len(sent) < _LARGE or group.size <= 2:
        result[:] = reduction.of(group.exchange(call, [sent] * group.size))
        return
    unit = reduction.dtype.itemsize
    share = reduction.of(group.exchange(call, split(sent, group.size, unit)))
    all_to_all(group, call, [share] * group.size, split(result, group.size, unit))


def reduce(
    group: Communicator,
    call: Call,
    sent: memoryview,
    result: memoryview,
    reduction: Reduction,
    root: int,
) -> None:
    parts = group.exchange(call, [sent if peer == root else b"" for peer in range(group.size)])
    if group.rank == root:
        result[:] = reduction.of(parts)


def scatter(
    group: Communicator, call: Call, parts: Sequence[Any], result: memoryview, root: int
) -> None:
    """Give each rank its part of the root's. A broadcast has the same part for all."""
    result[:] = group.exchange(call, parts if group.rank == root else [b""] * group.size)[root]
