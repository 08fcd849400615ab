"""The optimizer's state in a few flat blocks, which a step walks slice by slice.

Whatever a step needs beside the state is then as large as a slice, and not as the model.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# In elements. Pinned memory comes in powers of two, so a full block wastes none.
BLOCK = 2**26
SLICE = 2**23


class Slice(NamedTuple):
    """A range of a block.

    Attributes:
        spans: each parameter that has elements in it, and which of its elements those are.
        state: that range of each of the block's tensors.
    """

    spans: list[tuple[Tensor, slice]]
    state: dict[str, Tensor]

    def weights(self) -> list[Tensor]:
        return [param.detach().view(-1)[span] for param, span in self.spans]

    def gradients(self) -> list[Tensor]:
        return [vars(param)["decoupled_grad"].view(-1)[span] for param, span in self.spans]


class Block:
    """For each kind of state, one tensor of zeros that covers all of `params`."""

    def __init__(
        self,
        params: Sequence[Tensor],
        dtypes: Mapping[str, torch.dtype],
        zeros: Callable[[int, torch.dtype], Tensor],
    ) -> None:
        self.params = params
        self._edges = [0, *itertools.accumulate(param.numel() for param in params)]
        self._state = {name: zeros(self._edges[-1], dtype) for name, dtype in dtypes.items()}

    def states(self) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """Yield each parameter with its part of the state."""
        for param, (start, stop) in zip(self.params, itertools.pairwise(self._edges), strict=True):
            yield param, {name: x[start:stop].view(param.shape) for name, x in self._state.items()}

    def slices(self) -> Iterator[Slice]:
        for first in range(0, self._edges[-1], SLICE):
            last = first + SLICE
            spans = [
                (param, slice(max(first - start, 0), last - start))
                for param, start in zip(self.params, self._edges, strict=False)
                if first < start + param.numel() and start < last
            ]
            yield Slice(spans, {name: x[first:last] for name, x in self._state.items()})


def in_blocks(params: Sequence[Tensor]) -> list[list[Tensor]]:
    """Group parameters of one dtype in the order of their memory, which their gradients share."""
    blocks: list[list[Tensor]] = []
    size = 0
    for param in sorted(params, key=lambda each: (str(each.dtype), each.data_ptr())):
        size += param.numel()
        if not blocks or size > BLOCK or blocks[-1][0].dtype != param.dtype:
            blocks.append([])
            size = param.numel()
        blocks[-1].append(param)
    return blocks
