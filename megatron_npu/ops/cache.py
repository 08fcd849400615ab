"""Work that every layer would repeat on the same tensor, done once."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

Result = TypeVar("Result")

_forward_pass: ContextVar[object] = ContextVar("forward_pass", default=None)


@contextmanager
def one_forward_pass() -> Iterator[None]:
    """A promise that masks, lengths and angles stay as they are. Inference tensors need it."""
    token = _forward_pass.set(object())
    try:
        yield
    finally:
        _forward_pass.reset(token)


def once_per_tensor(function: Callable[..., Result]) -> Callable[..., Result]:
    """Keep `function(tensor, *key)` for as long as the tensor lives and is not written to.

    The result must not be the tensor or a view of it, or neither would ever be freed.
    """
    results = WeakIdKeyDictionary()

    @functools.wraps(function)
    def cached(tensor: torch.Tensor, *key: Hashable) -> Result:
        version = _forward_pass.get() if tensor.is_inference() else tensor._version
        if tensor.requires_grad or version is None:
            return function(tensor, *key)
        # What is made in inference mode cannot be trained on.
        stamp = (version, torch.is_inference_mode_enabled(), key)
        entry = results.get(tensor)
        if entry is None or entry[0] != stamp:
            entry = results[tensor] = (stamp, function(tensor, *key))
        return entry[1]

    return cached


@functools.lru_cache(maxsize=32)
def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor that is copied to the device once, and that callers must not write to."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)
