"""How one of Megatron's tensors is made of Hugging Face's tensors, and taken apart again."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from megatron_npu.checkpoints.formats.stored import Index
from megatron_npu.checkpoints.huggingface.folders import Region

Shape = tuple[int, ...]
EVERYTHING = slice(None)
_QUIET_SECONDS, _SECONDS_BETWEEN_LINES = 2, 15


@dataclass(frozen=True)
class Link:
    """One tensor of Megatron's, and the Hugging Face tensors that hold the same numbers.

    Megatron fuses projections that read the same input, such as Q, K and V, so its tensor consists
    of one or more parts along the rows. Hugging Face has a tensor for each part, or one tensor with
    all parts.
    """

    # The key in a torch_dist checkpoint.
    ours: str
    # The names in the safetensors files.
    theirs: tuple[str, ...]
    # The number of rows of each part, as Megatron orients it.
    rows: tuple[int, ...]
    # The rest of the shape, which is empty for a vector.
    columns: Shape = ()
    # Megatron takes rows from each part in turn, this many times: once per query group for QKV.
    groups: int = 1
    # Whether Hugging Face's weight is [inputs, outputs], where Megatron's is [outputs, inputs].
    transposed: bool = False
    # Where Megatron stacks layers or experts under one key: which one this is, and of how many.
    index: Index = ()
    counts: Index = ()
    # As `groups`, for a single tensor of Hugging Face's that holds all parts.
    their_groups: int = 1
    # Whether Hugging Face's tensors have a first axis for the experts, which come last in `index`.
    stacks_experts: bool = False
    # What Megatron's numbers have more than Hugging Face's: -1 for a gain that only it centres.
    shift: float = 0.0

    @property
    def shape(self) -> Shape:
        """The shape of Megatron's tensor, for one layer and one expert."""
        return sum(self.rows), *self.columns

    @property
    def their_shapes(self) -> list[Shape]:
        """The shape of each tensor in `theirs`."""
        shapes = [(rows, *self.columns) for rows in self._their_sizes()]
        experts = self.counts[-1:] if self.stacks_experts else ()
        return [(*experts, *(shape[::-1] if self.transposed else shape)) for shape in shapes]

    def place_in_theirs(self) -> tuple[Any, bool] | None:
        """If several links share their tensors, return this one's index and if it is the last."""
        if not self.stacks_experts:
            return None
        return self.index[-1], self.index[-1] == self.counts[-1] - 1

    def read(
        self,
        read: Callable[[str, Region], Tensor],
        rows: slice = EVERYTHING,
        columns: slice = EVERYTHING,
    ) -> Tensor:
        """Return some rows and columns of Megatron's tensor, and ask `read` only for those."""
        wanted = self._their_rows()[rows]
        sizes = self._their_sizes()
        starts, result = itertools.accumulate(sizes, initial=0), None
        for name, start, size in zip(self.theirs, starts, sizes, strict=False):
            (here,) = ((start <= wanted) & (wanted < start + size)).nonzero(as_tuple=True)
            if len(here) or not len(wanted):
                block = self._read_rows(read, name, wanted[here] - start, columns)
                if len(here) == len(wanted):
                    return block
                result = (
                    block.new_empty(len(wanted), *block.shape[1:]) if result is None else result
                )
                result[here] = block.to(result.dtype)
        assert result is not None
        return result

    def _read_rows(
        self, read: Callable[[str, Region], Tensor], name: str, rows: Tensor, columns: slice
    ) -> Tensor:
        first, end = (int(rows.min()), int(rows.max()) + 1) if len(rows) else (0, 1)
        region = (slice(first, end), columns) if self.columns else (slice(first, end),)
        expert = self.index[-1:] if self.stacks_experts else ()
        block = read(name, (*expert, *(region[::-1] if self.transposed else region)))
        block = block.t() if self.transposed else block
        block = block + self.shift if self.shift else block
        return block if torch.equal(rows, torch.arange(first, end)) else block[rows - first]

    def _their_sizes(self) -> Shape:
        return self.rows if len(self.theirs) > 1 else self.shape[:1]

    def _their_rows(self) -> Tensor:
        """For each of Megatron's rows, its place among all the rows of Hugging Face's tensors."""
        parts = _parts(torch.arange(sum(self.rows)), self.rows, self.their_groups)
        return _joined(parts, self.groups)

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Take Megatron's tensor apart into those that `theirs` names, or an expert's of those."""
        order = self._their_rows().argsort()
        is_in_order = torch.equal(order, torch.arange(len(order)))
        whole = tensor if is_in_order else tensor[order]
        whole = whole - self.shift if self.shift else whole
        parts = whole.split(self.rows) if len(self.theirs) > 1 else [whole]
        return [(part.t() if self.transposed else part).contiguous() for part in parts]


@dataclass(frozen=True)
class GatedQkvLink(Link):
    """Q with an output gate, K and V. The first part has each head's query and then its gate.

    Megatron has all queries of a group, and then their gates.
    """

    head_size: int = 1

    def _their_rows(self) -> Tensor:
        first, *others = torch.arange(sum(self.rows)).split(self.rows)
        by_kind = first.view(self.groups, -1, 2, self.head_size).transpose(1, 2).flatten()
        return _joined([by_kind, *others], self.groups)


@dataclass(frozen=True)
class PartLink(Link):
    """One of several tensors of Megatron's, which Hugging Face has fused into one."""

    # The number of rows of each of those, and which one this is.
    all_rows: Shape = ()
    part: int = 0

    def place_in_theirs(self) -> tuple[Any, bool]:
        return self._their_rows(), self.part == len(self.all_rows) - 1

    def _their_sizes(self) -> Shape:
        return (sum(self.all_rows),)

    def _their_rows(self) -> Tensor:
        whole = torch.arange(sum(self.all_rows))
        return _parts(whole, self.all_rows, self.their_groups)[self.part]


def _parts(whole: Tensor, rows: Shape, groups: int) -> list[Tensor]:
    grouped = whole.unflatten(0, (groups, -1)).split([each // groups for each in rows], dim=1)
    return [part.flatten(0, 1) for part in grouped]


def _joined(parts: Sequence[Tensor], groups: int) -> Tensor:
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)


def with_progress(links: Sequence[Link]) -> Iterator[Link]:
    """Go through the links, and show how many weights are done. A log gets few lines."""
    total = sum(math.prod(link.shape) for link in links)
    interval = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LINES
    settings: Any = {"unit": " weights", "unit_scale": True, "delay": _QUIET_SECONDS}
    with tqdm(total=total, mininterval=interval, maxinterval=interval, **settings) as bar:
        for link in links:
            yield link
            bar.update(math.prod(link.shape))
