"""Run a program's operators on shapes: allocate their results, compute nothing, and record them."""

import enum
import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from megatron_npu.emulator import operator_facts as facts
from megatron_npu.emulator.kernels.registration import host, named_arguments
from megatron_npu.emulator.source import source_line
from megatron_npu.rehearsal.device import values
from megatron_npu.rehearsal.device.calls import Call, depends_on_values, key_of
from megatron_npu.rehearsal.device.offloaded import Offloaded
from megatron_npu.rehearsal.device.peers import FUSED_COLLECTIVES, Peers
from megatron_npu.rehearsal.device.recorder import Recorder
from megatron_npu.rehearsal.device.work import work_of
from megatron_npu.rehearsal.events import Kernel, Work

_FAKE = torch._C._TorchDispatchModeKey.FAKE  # under which PyTorch itself only works out shapes
_PLAIN_TYPES = {Tensor, torch.nn.Parameter}
_LIFT_FRESH = torch.ops.aten.lift_fresh.default
# Its flag stays as it is, so that no step is skipped for an overflow.
_CHECKS_FOR_OVERFLOW = "_amp_foreach_non_finite_check_and_unscale_"


class _Route(enum.Enum):
    AS_IT_IS = "a view or an allocation"
    DECOMPOSED = "made of other operators"
    INSIDE = "a collective or a custom operator, which launches others"
    ON_SHAPES = "a kernel"


@functools.cache
def _route(op: Any) -> _Route:
    if not isinstance(op, OpOverload):
        return _Route.AS_IT_IS
    if facts.decomposes(op):
        return _Route.DECOMPOSED
    if op.namespace not in ("aten", "npu"):
        return _Route.INSIDE
    return _Route.ON_SHAPES if facts.touches_data(op) else _Route.AS_IT_IS


@dataclass
class _Known:
    """A call, and what its first run has shown."""

    call: Call
    needs_values: bool  # its results are on the host, or their shapes depend on values
    work: Work | None = None
    sync_cause: str | None = None
    on_ai_cpu: str | None = None
    kernels: dict[int, Kernel] = field(default_factory=dict)  # by stream


class OnShapes(TorchDispatchMode):
    """Holds for the thread that enters it, and for that thread's backward passes."""

    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder, peers: Peers) -> None:
        super().__init__()
        self._recorder, self._peers = recorder, peers
        self._known: dict[Hashable, _Known] = {}
        self._offloaded = Offloaded(recorder)
        self._is_in_a_collective = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and hiding from the compiler slows every call

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(_FAKE):
            return op(*args, **kwargs)
        if types and not _PLAIN_TYPES.issuperset(types):
            return NotImplemented  # a DTensor comes back with its local tensors
        route = _route(op)
        if route is _Route.ON_SHAPES:
            return self._on_shapes(op, args, kwargs)
        if route is _Route.DECOMPOSED:
            with self:
                return op.decompose(*args, **kwargs)
        if route is _Route.INSIDE and any(map(facts.is_on_device, tree_leaves((args, kwargs)))):
            return self._look_inside(op, args, kwargs)
        result = op(*args, **kwargs)
        if op is _LIFT_FRESH and facts.is_new_from_python(op, result):
            values.copy(result, host(result))
            self._recorder.synchronize(self._recorder.current_stream(), "copy to the device")
        return result

    def _look_inside(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if op.namespace != "c10d":
            with self:
                return op.redispatch(facts.ON_THE_DEVICE, *args, **kwargs)
        with self._peers.joining(facts.name_of(op), named_arguments(op, args, kwargs)), self:
            self._is_in_a_collective = True
            try:
                return op.redispatch(facts.ON_THE_DEVICE, *args, **kwargs)
            finally:
                self._is_in_a_collective = False

    def _on_shapes(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        operands: list[Tensor] = []
        key = op, key_of(args, operands), tuple(kwargs), key_of(list(kwargs.values()), operands)
        target = kwargs.get("device")
        device = next((x.device for x in operands if not x.is_cpu), target)
        if any(x.is_meta for x in operands) or (target and target.type == "meta"):
            return op(*args, **kwargs)
        if device is None or device.type != "npu":
            return self._offloaded.run(key, op, args, kwargs, operands)
        if key not in self._known:
            self._known[key] = _first_call(op, args, kwargs, operands)
        known, new = self._known[key], list[Tensor]()
        if known.needs_values:
            results = _run_with_values(known.call, operands, device, kwargs, new)
        else:
            results = known.call.allocate(operands, device, new)
            _follow_values(known.call, operands, new)
        if known.work is None or known.needs_values or any(x.is_cpu for x in operands):
            self._record_closely(known, args, kwargs, operands, new, results)
        else:
            self._record(known)
        if known.call.name in FUSED_COLLECTIVES:
            assert known.work is not None
            self._peers.fuse(known.call.name, named_arguments(op, args, kwargs), known.work)
        return results

    def _record_closely(
        self,
        known: _Known,
        args: Any,
        kwargs: dict[str, Any],
        operands: list[Tensor],
        new: list[Tensor],
        results: Any,
    ) -> None:
        """Record a first call, or one whose cost depends on values or on pinned memory."""
        call = known.call
        given = named_arguments(call.op, args, kwargs)
        reads = [operands[index] for index in call.reads]
        writes = [*(operands[index] for index in call.written), *new]
        known.work = work_of(call.name, given, facts.launches(call.op, args), reads, writes)
        known.kernels.clear()
        known.sync_cause = facts.sync_cause(call.op, given, results)
        if dtype := facts.ai_cpu_dtype(call.op, given, results):
            known.on_ai_cpu = f"{call.name} in {dtype}"
        self._record(known, blocks=known.sync_cause != facts.ON_SOME_CANN)

    def _record(self, known: _Known, blocks: bool = True) -> None:
        assert known.work is not None
        stream = self._recorder.current_stream()
        if stream not in known.kernels:
            known.kernels[stream] = Kernel(stream, known.call.name, known.work)
        kernel = known.kernels[stream]
        if known.on_ai_cpu:
            kernel = kernel._replace(on_ai_cpu=(known.on_ai_cpu, source_line()))
        if self._is_in_a_collective:  # which counts as one launch, with all that it does
            kernel = kernel._replace(work=kernel.work._replace(launches=0))
        self._recorder.launch(kernel)
        if known.sync_cause:
            self._recorder.synchronize(stream, known.sync_cause, blocks)


def _first_call(
    op: OpOverload, args: Any, kwargs: dict[str, Any], operands: list[Tensor]
) -> _Known:
    call = Call(op, args, kwargs, operands)
    target = kwargs.get("device")
    needs_values = (
        (target is not None and target.type == "cpu")
        or any(operands[index].is_cpu for index in call.written)
        or depends_on_values(op, args)
    )
    if not needs_values:
        call.find_shapes(operands)
    return _Known(call, needs_values)


def _follow_values(call: Call, operands: list[Tensor], new: list[Tensor]) -> None:
    """Whole numbers and flags are followed even from made-up operands: programs branch on them."""
    if call.name == _CHECKS_FOR_OVERFLOW:
        return
    outputs = [*(operands[index] for index in call.written), *new]
    followed: list[Tensor | None] = [None] * len(outputs)
    if call.is_followable and all(values.is_known(x) for x in operands if x.is_cpu):
        is_exact = all(values.is_known(operands[index]) for index in call.reads)
        followed = [x if _is_followed(x, is_exact) else None for x in outputs]
    if any(x is not None for x in followed):
        values.derive(call, operands, call.written, followed)
    for index, output in zip(call.written, followed, strict=False):
        if output is None:
            values.forget(operands[index])


def _is_followed(output: Tensor, is_exact: bool) -> bool:
    if not output.is_floating_point():
        return True
    is_whole = is_exact and output.nbytes == output.untyped_storage().nbytes()
    return is_whole or (is_exact and values.is_known(output))


def _run_with_values(
    call: Call, operands: list[Tensor], device: torch.device, kwargs: Any, new: list[Tensor]
) -> Any:
    if call.name in ("copy_", "_to_copy"):
        return _copy_to_the_host(call, operands, kwargs, new)
    results = call.run_on_host([values.on_the_host(operand) for operand in operands])
    if kwargs.get("device") is not None and kwargs["device"].type == "cpu":
        return results

    def on_the_device(result: Tensor) -> Tensor:
        if any(result is operand for operand in operands):
            return result
        new.append(torch.empty(result.shape, dtype=result.dtype, device=device))
        values.copy(new[-1], result)
        return new[-1]

    return tree_map_only(Tensor, on_the_device, results)


def _copy_to_the_host(call: Call, operands: list[Tensor], kwargs: Any, new: list[Tensor]) -> Tensor:
    """A large tensor of unknown content is not copied, so that its pages stay untouched."""
    source = operands[-1]
    if call.name == "_to_copy":
        dtype = kwargs.get("dtype") or source.dtype
        is_pinned = bool(kwargs.get("non_blocking"))  # as torch_npu does
        new.append(torch.empty(source.shape, dtype=dtype, device="cpu", pin_memory=is_pinned))
    target = new[0] if new else operands[0]
    if values.is_hollow(target):
        return target
    if values.is_known(source) or not values.leave_hollow(target):
        target.copy_(values.on_the_host(source))
    return target
