"""The few values that a step must know, such as how many tokens each expert has.

No device memory is ever written. Instead a storage may carry the recipe for its content, which is
followed on the host only if the program reads it. A storage without one holds made-up content:
ones if it is read as floats, so that losses and norms are finite, and zeros otherwise. Equal
recipes are one object, so each layer and each micro-batch after the first costs a look-up.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

MOST_ELEMENTS = 2**26  # of a tensor whose content is followed
_MOST_HOST_FLOATS = 2**20  # more than these, copied from the host, are weights
_DEEPEST = 100  # recipes within recipes, as in a running total
_LEAST_HOLLOW = 2**18  # bytes
_CONTENT, _HOLLOW = "rehearsed_content", "rehearsed_as_hollow"

# From host operands, of which it may write to some, to the tensors that it has made or written.
Function = Callable[[list[Tensor]], Sequence[Tensor]]


class Content(NamedTuple):
    """A storage's bytes: those under one of a recipe's outputs."""

    recipe: "Recipe"
    output: int


class Operand(NamedTuple):
    """A tensor as it was at one moment."""

    content: Content | None
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    storage_elements: int


@dataclass(eq=False)
class Recipe:
    function: Function
    operands: tuple[Operand, ...] = ()
    written: tuple[int, ...] = ()  # the operands that the function writes to
    depth: int = 0
    kept: list[UntypedStorage] | None = field(default=None, repr=False)


_recipes: dict[object, Recipe] = {}


def is_known(tensor: Tensor) -> bool:
    """Whether a tensor's content has a recipe, or is on the host and small enough to get one."""
    if tensor.is_cpu:
        return not is_hollow(tensor) and tensor.numel() <= (
            _MOST_HOST_FLOATS if tensor.is_floating_point() else MOST_ELEMENTS
        )
    return getattr(tensor.untyped_storage(), _CONTENT, None) is not None


def is_hollow(tensor: Tensor) -> bool:
    """Whether a host tensor is as empty as a device's, with pages that must stay untouched."""
    return hasattr(tensor.untyped_storage(), _HOLLOW)


def leave_hollow(tensor: Tensor) -> bool:
    """Mark a host tensor whose content is unknown, if it is worth that. Return whether it is."""
    is_large = tensor.is_floating_point() and tensor.untyped_storage().nbytes() >= _LEAST_HOLLOW
    if is_large:
        setattr(tensor.untyped_storage(), _HOLLOW, True)
    return is_large


def forget(tensor: Tensor) -> None:
    """Note that something unknown has been written to a tensor."""
    setattr(tensor.untyped_storage(), _CONTENT, None)


def derive(
    function: Function,
    operands: Sequence[Tensor],
    written: tuple[int, ...],
    outputs: Sequence[Tensor | None],
) -> None:
    """Note that `outputs` now hold what `function` gives for the operands. None skips an output."""
    before = tuple(map(_operand, operands))
    recipe = _recipes.get((function, before))
    if recipe is None:
        depth = 1 + max((each.content.recipe.depth for each in before if each.content), default=0)
        recipe = _recipes[function, before] = Recipe(function, before, written, depth)
    is_small = all(before[index].storage_elements <= MOST_ELEMENTS for index in written)
    for index, output in enumerate(outputs):
        if output is not None:
            content = Content(recipe, index) if is_small and recipe.depth < _DEEPEST else None
            setattr(output.untyped_storage(), _CONTENT, content)


def copy(target: Tensor, source: Tensor) -> None:
    """Note that a device's tensor now holds what `source` does, which may be on the host."""
    if is_known(source):
        derive(_copy, [target, source], (0,), [target])
    else:
        forget(target)


def on_the_host(tensor: Tensor) -> Tensor:
    """Return a host tensor with a tensor's known or made-up content. Do not write to it."""
    if tensor.is_cpu:
        return tensor
    operand, followed = _operand(tensor), dict[Recipe, list[UntypedStorage]]()
    result = _materialized(operand, followed)
    if operand.content:
        operand.content.recipe.kept = _follow(operand.content.recipe, followed)
    return result


def _copy(operands: list[Tensor]) -> list[Tensor]:
    target, source = operands
    return [target.copy_(source)]


def _operand(tensor: Tensor) -> Operand:
    if tensor.is_cpu:
        return _constant(tensor)
    storage = tensor.untyped_storage()
    return Operand(
        getattr(storage, _CONTENT, None),
        tensor.shape,
        tensor.stride(),
        int(tensor.storage_offset()),
        tensor.dtype,
        storage.nbytes() // tensor.itemsize,
    )


def _constant(tensor: Tensor) -> Operand:
    flat = tensor.detach().contiguous().flatten()
    digest = hashlib.sha1(flat.view(torch.uint8).numpy().data).digest() if len(flat) else b""
    if digest not in _recipes:
        own = flat.clone()
        _recipes[digest] = Recipe(lambda operands: [own])
    stride = flat.view(tensor.shape).stride()
    return Operand(Content(_recipes[digest], 0), tensor.shape, stride, 0, tensor.dtype, len(flat))


def _follow(recipe: Recipe, followed: dict[Recipe, list[UntypedStorage]]) -> list[UntypedStorage]:
    if recipe.kept is not None:
        return recipe.kept
    if recipe not in followed:
        operands = [
            _materialized(operand, followed, is_written=index in recipe.written)
            for index, operand in enumerate(recipe.operands)
        ]
        followed[recipe] = [output.untyped_storage() for output in recipe.function(operands)]
    return followed[recipe]


def _materialized(
    operand: Operand, followed: dict[Recipe, list[UntypedStorage]], is_written: bool = False
) -> Tensor:
    if operand.content:
        storage = _follow(operand.content.recipe, followed)[operand.content.output]
        storage = storage.clone() if is_written else storage
    else:
        made_up = torch.full((), operand.dtype.is_floating_point, dtype=operand.dtype)
        if not is_written:
            return made_up.expand(operand.shape)
        storage = made_up.repeat(operand.storage_elements).untyped_storage()
    result = torch.empty(0, dtype=operand.dtype)
    return result.set_(storage, operand.offset, operand.shape, operand.stride)
