"""Show the detector what each operator reads and writes, and when it makes the host wait."""

from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_npu.emulator import operator_facts as facts
from megatron_npu.emulator.kernels.registration import named_arguments
from megatron_npu.emulator.races import hangs
from megatron_npu.emulator.races.detector import Detector, Use

_FAKE = torch._C._TorchDispatchModeKey.FAKE  # under which PyTorch only works out shapes


class Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self._detector = detector

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(_FAKE) or not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        if not set(types) <= {Tensor, torch.nn.Parameter}:
            return NotImplemented  # a DTensor comes back with its local tensors
        if facts.decomposes(op):
            with self:
                return op.decompose(*args, **kwargs)
        if op.namespace not in ("aten", "npu"):
            return self._look_inside(op, args, kwargs)
        result = op(*args, **kwargs)
        if facts.touches_data(op):
            self._observe(op, named_arguments(op, args, kwargs), result)
        elif facts.is_new_from_python(op, result):
            self._detector.history.clocks.synchronize_stream(_current_stream(result))
        return result

    def _look_inside(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """A collective or a custom operator launches other operators, perhaps on other streams."""
        if op.namespace == "c10d":
            hangs.watch()
        if not any(map(facts.is_on_device, tree_leaves((args, kwargs)))):
            return op(*args, **kwargs)
        with self:
            return op.redispatch(facts.ON_THE_DEVICE, *args, **kwargs)

    def _observe(self, op: OpOverload, given: dict[str, Any], result: Any) -> None:
        name, uses = facts.name_of(op), _uses(op, given, result)
        on_device = [use for use in uses if facts.is_on_device(use[0])]
        on_host = [use for use in uses if use[0].is_cpu]
        if not on_device:
            self._detector.host(name, on_host)
            return
        stream = _current_stream(on_device[0][0])
        if facts.is_pinned_copy(op, given, result):
            self._detector.kernel(name, stream, uses)
            return
        syncs = facts.sync_cause(op, given, result) not in (None, facts.ON_SOME_CANN)
        if syncs and facts.syncs_before_its_kernel(op):
            self._detector.history.clocks.synchronize_stream(stream)
        self._detector.kernel(name, stream, on_device)
        if syncs and not facts.syncs_before_its_kernel(op):
            self._detector.history.clocks.synchronize_stream(stream)
        self._detector.host(name, on_host)


def _uses(op: OpOverload, given: dict[str, Any], result: Any) -> list[Use]:
    uses = []
    if facts.name_of(op) not in facts.READS_ONLY_THE_SHAPE:
        for argument in op._schema.arguments:
            uses += [(x, argument.is_write) for x in tree_leaves(given.get(argument.name))]
    if not op._schema.is_mutable:
        uses += [(x, True) for x in tree_leaves(result)]
    return [(x, is_write) for x, is_write in uses if _has_bytes(x)]


def _has_bytes(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and value.numel() > 0


def _current_stream(tensor: Tensor) -> int:
    return torch_npu._C._npu_getCurrentRawStream(tensor.device.index)
