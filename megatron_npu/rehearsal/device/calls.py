"""What is the same about all calls of an operator with the same shapes and settings.

Working that out takes the operator's meta kernel, and its limits. A step repeats a few hundred
distinct calls many times, so each is worked out once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from megatron_npu.emulator import operator_facts as facts
from megatron_npu.emulator.kernels import aten, registration
from megatron_npu.rehearsal.device.values import MOST_ELEMENTS

_OVERWRITES_ITSELF = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}
_empty_strided = torch.ops.aten.empty_strided.default


@dataclass(frozen=True)
class _Operand:
    """Stands for the call's tensor of this number."""

    index: int


@dataclass(frozen=True)
class _New:
    """Stands for a result that is to be allocated."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


def key_of(value: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """Return what tells these arguments from others, and append their tensors to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype, value.is_cpu, value.requires_grad
    if isinstance(value, (list, tuple)):
        return tuple([key_of(each, tensors) for each in value])
    return type(value), None if isinstance(value, torch.Generator) else value


def depends_on_values(op: OpOverload, args: Sequence[Any]) -> bool:
    """Whether a call returns a number, or tensors whose shapes follow from values."""
    if facts.name_of(op) == "index":
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _numbered(value: Any, numbers: Iterator[int]) -> Any:
    """Put an `_Operand` in the place of each tensor, in the order in which `key_of` meets them."""
    if isinstance(value, Tensor):
        return _Operand(next(numbers))
    if isinstance(value, (list, tuple)):
        return [_numbered(each, numbers) for each in value]
    return None if isinstance(value, torch.Generator) else value


class Call:
    """An operator with its settings, and the shapes of its operands.

    Attributes:
        reads, written: the numbers of the operands whose content it uses, and of those it changes.
        is_followable: whether its results can be computed on the host, and are small enough.
    """

    def __init__(
        self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Tensor]
    ) -> None:
        self.op, self.name = op, facts.name_of(op)
        numbers = iter(range(len(operands)))
        self._args = _numbered(args, numbers)
        self._kwargs = {name: _numbered(value, numbers) for name, value in kwargs.items()}
        if self.name == "_to_copy":
            self._narrow_float64(operands[0])
        self.reads, self.written = self._uses()
        is_repeatable = op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in op.tags
        self.is_followable = is_repeatable and all(x.numel() <= MOST_ELEMENTS for x in operands)
        self._results: Any = None
        self._resized: list[tuple[int, torch.Size]] = []

    def _narrow_float64(self, source: Tensor) -> None:
        """torch_npu answers a plain cast to float64 with float32."""
        is_plain = self._kwargs.get("device") is None and self._kwargs.get("layout") is None
        if is_plain and source.dtype != self._kwargs.get("dtype") == torch.float64:
            self._kwargs["dtype"] = torch.float32

    def _uses(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        given = registration.named_arguments(self.op, self._args, self._kwargs)
        reads: list[int] = []
        written: list[int] = []
        for position, argument in enumerate(self.op._schema.arguments):
            leaves = tree_leaves(given.get(argument.name))
            indices = [leaf.index for leaf in leaves if isinstance(leaf, _Operand)]
            is_overwritten = argument.is_out or (position == 0 and self.name in _OVERWRITES_ITSELF)
            if not (is_overwritten or self.name in facts.READS_ONLY_THE_SHAPE):
                reads += indices
            if argument.is_write:
                written += indices
        return tuple(reads), tuple(written)

    def find_shapes(self, operands: list[Tensor], on_an_npu: bool = True) -> None:
        """Check the call against an NPU's limits, and work out the shapes of its results."""
        shapes = [_on_meta(operand) for operand in operands]
        args, kwargs = self._arguments(shapes, "meta")
        if not on_an_npu:
            results = self.op(*args, **kwargs)
        elif self.op.namespace == "npu":
            given = registration.named_arguments(self.op, args, kwargs)
            results = registration.run_on_shapes(self.op, given)
        else:
            results = aten.run_on_shapes(self.op, args, kwargs)
        numbers = {id(shape): index for index, shape in enumerate(shapes)}

        def stand_in(result: Tensor) -> _Operand | _New:
            if id(result) in numbers:
                return _Operand(numbers[id(result)])
            self.is_followable &= result.numel() <= MOST_ELEMENTS
            return _New(result.shape, result.stride(), result.dtype)

        self._results = tree_map_only(Tensor, stand_in, results)
        self._resized = [
            (index, shapes[index].shape)
            for index in self.written
            if shapes[index].shape != operands[index].shape
        ]

    def allocate(self, operands: list[Tensor], device: torch.device, new: list[Tensor]) -> Any:
        """Return the call's results without computing them, and append the new ones to `new`."""
        for index, shape in self._resized:
            operands[index].resize_(shape)
        return self._allocated(self._results, operands, device, new)

    def _allocated(
        self, result: Any, operands: list[Tensor], device: torch.device, new: list[Tensor]
    ) -> Any:
        if isinstance(result, _New):
            new.append(
                _empty_strided(result.shape, result.stride, dtype=result.dtype, device=device)
            )
            return new[-1]
        if isinstance(result, _Operand):
            operand = operands[result.index]
            return operand if result.index in self.written else operand.detach()
        if isinstance(result, (list, tuple)):
            return type(result)([self._allocated(each, operands, device, new) for each in result])
        return result

    def run_on_host(self, operands: list[Tensor]) -> Any:
        args, kwargs = self._arguments(operands, "cpu")
        return self.op(*args, **kwargs)

    def __call__(self, operands: list[Tensor]) -> list[Tensor]:
        """Compute on the host. Return the written operands, and then the new results."""
        pairs = zip(
            tree_leaves(self._results), tree_leaves(self.run_on_host(operands)), strict=True
        )
        new = [
            torch.empty_strided(like.shape, like.stride, dtype=like.dtype).copy_(result)
            for like, result in pairs
            if isinstance(like, _New)
        ]
        return [*(operands[index] for index in self.written), *new]

    def _arguments(self, operands: list[Tensor], device: str) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = tree_map_only(
            _Operand, lambda each: operands[each.index], (self._args, self._kwargs)
        )
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device(device)
        return args, kwargs


def _on_meta(tensor: Tensor) -> Tensor:
    shape = _empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return shape.requires_grad_(tensor.requires_grad)  # some limits depend on that
