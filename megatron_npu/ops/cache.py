"""Work that every layer would repeat on the same tensor, done once."""

import functools
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

from megatron_npu.patching import holding

Result = TypeVar("Result")

_forward_pass: ContextVar[object] = ContextVar("forward_pass", default=None)


def one_forward_pass() -> AbstractContextManager[None]:
    """Promise that masks, lengths and angles stay as they are inside the block.

    Inference tensors have no version counter, so results for them are cached only in here.
    """
    return holding(_forward_pass, object())


def once_per_tensor(
    *, keep: int = 1, per_pass: bool = False
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Keep `function(tensor, *key)`, for `keep` keys, while the tensor lives and is not written to.

    Collectives and `.data` write unseen, so `per_pass` computes anew in each forward pass. The
    result must not be the tensor or a view of it, or neither would ever be freed.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        entries = WeakIdKeyDictionary()

        @functools.wraps(function)
        def cached(tensor: torch.Tensor, *key: Hashable) -> Result:
            now = _forward_pass.get()
            version = now if tensor.is_inference() else tensor._version
            if tensor.requires_grad or version is None:
                return function(tensor, *key)
            # What is made in inference mode cannot be trained on.
            stamp = (version, torch.is_inference_mode_enabled())
            then, their_stamp, results = entries.get(tensor, (None, None, {}))
            if their_stamp != stamp or (per_pass and now not in (None, then)):
                results = {}
                entries[tensor] = (now, stamp, results)
            if key not in results:
                if len(results) == keep:
                    del results[next(iter(results))]
                results[key] = function(tensor, *key)
            return results[key]

        return cached

    return decorate


@functools.lru_cache(maxsize=32)
def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return a tensor that is copied to the device only once. Callers must not write to it."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)
