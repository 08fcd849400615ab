"""Consecutive runs of rows, such as each expert's tokens."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor


class Groups:
    """The sizes stay on the device: only `sizes` waits for it, and only if the host lacks them."""

    def __init__(self, counts: Tensor, on_host: list[int] | None = None) -> None:
        self.counts, self._on_host = counts, on_host

    @classmethod
    def of(cls, counts: "Groups | Tensor | Sequence[int]", device: torch.device) -> "Groups":
        if isinstance(counts, Groups):
            return counts
        counts = torch.as_tensor(counts)
        return cls(counts.to(device), counts.tolist() if counts.is_cpu else None)

    @functools.cached_property
    def sizes(self) -> list[int]:
        return self.counts.tolist() if self._on_host is None else self._on_host

    @functools.cached_property
    def ends(self) -> Tensor:
        return self.counts.cumsum(0)  # int64 from any integers

    @functools.cached_property
    def is_empty(self) -> Tensor:
        return self.counts == 0

    def index_of_rows(self, rows: int) -> Tensor:
        """Each row's group. `repeat_interleave` would wait for the device."""
        boundaries = self.ends[:-1]
        marks = self.ends.new_zeros(rows + 1).index_add_(0, boundaries, torch.ones_like(boundaries))
        return marks[:rows].cumsum(0)
