"""Work that every layer would repeat on the same tensor, done once."""

import functools
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

Result = TypeVar("Result")


def once_per_tensor(function: Callable[..., Result]) -> Callable[..., Result]:
    """Keep `function(tensor, *key)` for as long as the tensor lives and is not written to.

    The result must not be the tensor or a view of it, or neither would ever be freed.
    """
    results = WeakIdKeyDictionary()

    @functools.wraps(function)
    def cached(tensor: torch.Tensor, *key: Hashable) -> Result:
        # Inference tensors have no version, and results made in that mode cannot be trained on.
        if tensor.requires_grad or tensor.is_inference() or torch.is_inference_mode_enabled():
            return function(tensor, *key)
        stamp = (tensor._version, key)
        entry = results.get(tensor)
        if entry is None or entry[0] != stamp:
            entry = results[tensor] = (stamp, function(tensor, *key))
        return entry[1]

    return cached
