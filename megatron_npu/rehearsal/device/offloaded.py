"""State that a job keeps on its host: it is allocated, and like the device's never touched.

A large host tensor is hollow if it was copied from the device, drawn at random, created pinned, or
computed from a hollow one. Other host tensors, such as a batch, are computed as usual.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from megatron_npu.emulator import operator_facts as facts
from megatron_npu.rehearsal.device import values
from megatron_npu.rehearsal.device.calls import Call, depends_on_values
from megatron_npu.rehearsal.device.recorder import Recorder
from megatron_npu.rehearsal.events import HostWork

_HOST = torch.device("cpu")


class Offloaded:
    """Runs the operators whose tensors are all on the host."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._calls: dict[Hashable, Call] = {}

    def run(
        self, key: Hashable, op: OpOverload, args: Any, kwargs: Any, operands: list[Tensor]
    ) -> Any:
        name = facts.name_of(op)
        if name == "zeros" and kwargs.get("pin_memory"):
            return _made_up(torch.empty(*args, **kwargs), 0)
        if op._schema.is_mutable and torch.Tag.nondeterministic_seeded in op.tags:
            values.leave_hollow(operands[0])
        if not any(map(values.is_hollow, operands)) or depends_on_values(op, args):
            return op(*args, **kwargs)
        new: list[Tensor] = []
        if name == "_pin_memory":
            new.append(results := torch.empty_like(operands[0], pin_memory=True))
            moved = operands
        else:
            call = self._call(key, op, args, kwargs, operands)
            results = call.allocate(operands, _HOST, new)
            moved = [operands[index] for index in (*call.reads, *call.written)]
            for index in call.written:
                values.leave_hollow(operands[index])
        for result in new:
            _made_up(result, result.is_floating_point())
        self._recorder.events.append(HostWork(name, sum(x.nbytes for x in (*moved, *new))))
        return results

    def _call(
        self, key: Hashable, op: OpOverload, args: Any, kwargs: Any, operands: list[Tensor]
    ) -> Call:
        if key not in self._calls:
            self._calls[key] = Call(op, args, kwargs, operands)
            self._calls[key].find_shapes(operands, on_an_npu=False)
        return self._calls[key]


def _made_up(tensor: Tensor, value: float) -> Tensor:
    return tensor if values.leave_hollow(tensor) else tensor.fill_(value)
