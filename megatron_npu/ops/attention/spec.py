"""What one call of attention computes, apart from its operands."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_npu.ops.cache import once_per_tensor
from megatron_npu.ops.masks import window_mask

Window = tuple[int | None, int | None]
FULL: Window = (None, None)
CAUSAL: Window = (None, 0)


@dataclass(frozen=True, eq=False)
class Spec:
    """The settings of one call of attention.

    Queries and keys are aligned at the bottom right: the last of each has the same position.
    """

    scale: float
    # How many keys before and after its own position a query sees. None is no limit.
    window: Window = FULL
    # Boolean, of four dimensions, broadcast to [b, heads, sq, sk]. True hides.
    mask: Tensor | None = None
    # Otherwise the caller knows that the mask leaves each query its own position.
    may_hide_all_keys: bool = True
    # Packed input, which takes no mask: the lengths of its sequences.
    query_lengths: tuple[int, ...] = ()
    key_lengths: tuple[int, ...] = ()
    # ALiBi, per head: slope * (key's position - query's position) is added to the scaled scores.
    slopes: tuple[float, ...] = ()
    # [heads]: one more logit in each softmax, whose weight goes to no value.
    sinks: Tensor | None = None
    # The scaled scores become softcap * tanh(scores / softcap), before ALiBi.
    softcap: float | None = None
    # Draws from the device's default generator.
    dropout: float = 0.0
    # Otherwise attention runs in plain operators.
    fused: bool = True
    # The keys come from a cache, so a kernel for inference may serve.
    decoding: bool = False
    # Is given the largest score of each head, for all keys or for some. It excludes sinks.
    watch: Callable[[Tensor], None] | None = None

    def packed(self, query_lengths: tuple[int, ...], key_lengths: tuple[int, ...]) -> "Spec":
        """Return the spec for packed sequences of these lengths.

        One sequence alone needs no packing, and may then be a batch.
        """
        if len(query_lengths) == 1:
            return self
        return replace(self, query_lengths=query_lengths, key_lengths=key_lengths)

    def sequences(self, queries: int, keys: int) -> Iterator[tuple[range, range]]:
        """Yield the rows of each sequence's queries and of its keys."""
        sides = (self.query_lengths or (queries,), self.key_lengths or (keys,))
        bounds = (itertools.pairwise(itertools.accumulate(side, initial=0)) for side in sides)
        return zip(*(itertools.starmap(range, side) for side in bounds), strict=True)

    def hidden(self, queries: int, keys: int, device: torch.device) -> Tensor | None:
        """Return all that is hidden as one full mask, for code that can take it in no other way."""
        if self.query_lengths:
            hidden = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device)
            for rows, columns in self.sequences(queries, keys):
                block = hidden[0, 0, rows.start : rows.stop, columns.start : columns.stop]
                block.copy_(window_mask(len(rows), len(columns), *self.window, device))
            return hidden
        if self.mask is not None:
            return _joined(self.mask, queries, keys, self.window)
        if self.window == FULL:
            return None
        return window_mask(queries, keys, *self.window, device)[None, None]


@once_per_tensor(keep=2)  # layers may alternate between a window and none
def _joined(mask: Tensor, queries: int, keys: int, window: Window) -> Tensor:
    return mask | window_mask(queries, keys, *window, mask.device)


class Attended(NamedTuple):
    """Attention's output [sq, b, heads, dv], and what backward needs beside the operands."""

    output: Tensor
    # [sq, b, heads], in fp32: a query's largest score, and its sum of exp(score - maximum).
    maximum: Tensor
    total: Tensor
    # From which backward draws the same dropout.
    random_state: Any = None
    # Both statistics as an NPU's kernel gives them, [sq, b, heads, 8], with each value eight times.
    lanes: Sequence[Tensor] | None = None
