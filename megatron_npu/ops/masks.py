"""Attention masks. As in Megatron and torch_npu, True hides a key."""

import functools

import torch
from torch import Tensor


def distances(queries: int, keys: int, diagonal: int, device: torch.device) -> Tensor:
    """Return how far each key is ahead of each query, as [queries, keys].

    The first query has the position of the key `diagonal`.
    """
    positions = torch.arange(diagonal, diagonal + queries, dtype=torch.int32, device=device)
    return torch.arange(keys, dtype=torch.int32, device=device) - positions[:, None]


def outside_window(ahead: Tensor, left: int | None, right: int | None) -> Tensor:
    """Return a mask that hides the keys more than `left` before or `right` after their query."""
    after = torch.zeros_like(ahead, dtype=torch.bool) if right is None else ahead > right
    return after if left is None else after | (ahead < -left)


def window_mask(
    queries: int, keys: int, left: int | None, right: int | None, device: torch.device
) -> Tensor:
    """Return the mask [queries, keys] of a window, aligned at the bottom right."""
    hidden = torch.ones(queries, keys, dtype=torch.bool, device=device)
    after = hidden.triu(keys if right is None else keys - queries + right + 1)
    return after if left is None else after | hidden.tril(keys - queries - left - 1)


@functools.lru_cache(maxsize=8)
def shared_causal_mask(size: int, device: torch.device) -> Tensor:
    """Return a cached square causal mask. Callers must not write to it."""
    with torch.inference_mode(False):  # it may be saved for backward later
        return window_mask(size, size, None, 0, device)
