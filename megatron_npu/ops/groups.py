"""Consecutive runs of rows, such as each expert's tokens."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_npu.ops.transfer import to_device


class Groups:
    """The number of rows in each group, kept on the device.

    Only `sizes` causes a host sync, and only if the counts were not also given on the host.
    """

    def __init__(self, counts: Tensor, on_host: list[int] | None = None) -> None:
        self.counts, self._on_host = counts, on_host

    @classmethod
    def of(cls, counts: "Groups | Tensor | Sequence[int]", device: torch.device) -> "Groups":
        """Return the groups for counts in any form, and keep a host copy where there is one."""
        if isinstance(counts, Groups):
            return counts
        counts = torch.as_tensor(counts)
        return cls(to_device(counts, device), counts.tolist() if counts.is_cpu else None)

    @functools.cached_property
    def sizes(self) -> list[int]:
        """The counts as a list on the host."""
        return self.counts.tolist() if self._on_host is None else self._on_host

    @functools.cached_property
    def ends(self) -> Tensor:
        """The row at which each group ends, on the device."""
        return self._ends.long()

    @functools.cached_property
    def _ends(self) -> Tensor:
        """In int32, because an NPU sums int64 on its slow AI CPU."""
        return self.counts.cumsum(0, dtype=torch.int32)

    def index_of_rows(self, rows: int) -> Tensor:
        """Return each row's group, without the host sync that `repeat_interleave` would cause."""
        boundaries = self._ends[:-1]
        marks = boundaries.new_zeros(rows + 1).index_add_(
            0, boundaries, torch.ones_like(boundaries)
        )
        return marks[:rows].cumsum(0, dtype=torch.int32)
