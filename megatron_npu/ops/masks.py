"""Attention masks. As in Megatron and torch_npu, True hides a key."""

import functools

import torch
from torch import Tensor


def causal_mask(queries: int, keys: int, device: torch.device) -> Tensor:
    """[queries, keys], aligned at the bottom right: the last query sees every key."""
    positions = torch.arange(keys - queries, keys, device=device)
    return torch.arange(keys, device=device) > positions[:, None]


def with_causal(mask: Tensor | None, queries: int, keys: int, device: torch.device) -> Tensor:
    """A new mask of four dimensions that hides the future, and all that `mask` hides."""
    future = causal_mask(queries, keys, device)[None, None]
    return future if mask is None else mask.bool() | future


@functools.lru_cache(maxsize=8)
def shared_causal_mask(size: int, device: torch.device) -> Tensor:
    """A square causal mask that callers must not write to."""
    with torch.inference_mode(False):  # it may be saved for backward later
        return causal_mask(size, size, device)


@functools.lru_cache(maxsize=4)
def window_mask(queries: int, keys: int, left: int, right: int, device: torch.device) -> Tensor:
    """Hides the keys more than `left` before or `right` after their query; -1 is no limit."""
    with torch.inference_mode(False):
        positions = torch.arange(keys - queries, keys, device=device)
        ahead = torch.arange(keys, device=device) - positions[:, None]
        return (ahead < -(keys if left < 0 else left)) | (ahead > (queries if right < 0 else right))
