"""The indexed dataset, which checks that its tokens are those that its index describes."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_npu.errors import DataError
from megatron_npu.patching import Patcher

if TYPE_CHECKING:
    from megatron.core.datasets.indexed_dataset import IndexedDataset


def initialize(
    original: Callable[..., None], self: IndexedDataset, path_prefix: str, *args: Any, **kwargs: Any
) -> None:
    """Open the dataset, and refuse a .bin file of another size than its .idx file says."""
    original(self, path_prefix, *args, **kwargs)
    tokens, index = Path(f"{path_prefix}.bin"), self.index
    if not (tokens.is_file() and len(index.sequence_lengths)):  # it may be in an object store
        return
    expected = int(index.sequence_pointers[-1]) + int(index.sequence_lengths[-1]) * index.dtype_size
    if (actual := tokens.stat().st_size) != expected:
        raise DataError(
            f"{tokens} has {actual} bytes, and its index {path_prefix}.idx describes {expected}. "
            "It is cut short, or belongs to another corpus. Copy both files again."
        )


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.datasets.indexed_dataset.IndexedDataset.initialize",
        initialize,
        why="Another corpus's tokens, or half of them, would be read by this index",
    )
