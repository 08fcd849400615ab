"""Read and write the rows of a tensor that the host knows by their ranges."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from megatron_npu.ops.transfer import to_device


class Rows:
    """A selection along the first dimension. One range is a slice; several need an index tensor."""

    def __init__(self, ranges: Iterable[range]) -> None:
        joined: list[range] = []
        for rows in filter(None, ranges):
            if joined and joined[-1].stop == rows.start:
                rows = range(joined.pop().start, rows.stop)
            joined.append(rows)
        self.ranges = tuple(joined)
        self._slice = slice(joined[0].start, joined[0].stop) if len(joined) == 1 else None

    def index(self, device: torch.device) -> Tensor:
        """Return the numbers of the rows, as a cached tensor on `device`."""
        return _index(self.ranges, device)

    def mask(self, length: int, device: torch.device) -> Tensor:
        """Return which of `length` rows these are, as a cached boolean tensor on `device`."""
        return _mask(self.ranges, length, device)

    def of(self, x: Tensor) -> Tensor:
        """Return these rows of `x`: a view if they are one range, and else a copy."""
        return x[self._slice] if self._slice else x.index_select(0, self.index(x.device))

    def put(self, destination: Tensor, x: Tensor) -> Tensor:
        """Write `x` into these rows of `destination`, and return `destination`."""
        if self._slice:
            destination[self._slice] = x
            return destination
        return destination.index_copy_(0, self.index(x.device), x.to(destination.dtype))

    def add(self, destination: Tensor, x: Tensor) -> None:
        """Add `x` to these rows of `destination`."""
        if self._slice:
            destination[self._slice].add_(x)
        else:
            destination.index_add_(0, self.index(x.device), x.to(destination.dtype))


@functools.lru_cache(maxsize=128)
def _index(ranges: tuple[range, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        parts = [torch.arange(rows.start, rows.stop) for rows in ranges or [range(0)]]
        return to_device(torch.cat(parts), device)


@functools.lru_cache(maxsize=16)
def _mask(ranges: tuple[range, ...], length: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        mask = torch.zeros(length, dtype=torch.bool, device="cpu")
        for rows in ranges:
            mask[rows.start : rows.stop] = True
        return to_device(mask, device)
