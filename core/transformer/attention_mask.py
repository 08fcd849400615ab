"""Read the masks that Megatron passes, once per mask and not once per layer."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from megatron_npu.errors import OptionError
from megatron_npu.ops.cache import once_per_tensor
from megatron_npu.ops.masks import causal_mask

_passes = WeakIdKeyDictionary()


class Masking(NamedTuple):
    causal: bool
    mask: Tensor | None  # four dimensions; True hides


def read_mask(
    mask: Tensor | None, scores_shape: tuple[int, ...], *, causal: bool, reader: object
) -> Masking:
    """What `mask`, and causality on top if asked for, hide of [b, heads, sq, sk] scores."""
    if mask is None:
        return Masking(causal, None)
    trailing = zip(reversed(mask.shape), reversed(scores_shape), strict=False)
    if not 2 <= mask.dim() <= 4 or any(have not in (1, want) for have, want in trailing):
        raise OptionError(
            f"An attention mask of shape {tuple(mask.shape)} does not broadcast to the scores, "
            f"{scores_shape}. Give a padding mask the shape [batch, 1, 1, keys], True where hidden."
        )
    if mask.dtype not in (torch.bool, torch.uint8):
        raise OptionError(f"An attention mask is boolean, True where hidden, not {mask.dtype}.")
    return _simplified(mask, *scores_shape[2:], causal, _forward_pass(mask, reader))


def _forward_pass(mask: Tensor, reader: object) -> int:
    """A layer that reads a mask again starts a new pass: numpy or `.data` may have refilled it."""
    count, readers = _passes.get(mask, (0, set()))
    if id(reader) in readers:
        count, readers = count + 1, set()
    _passes[mask] = count, readers | {id(reader)}
    return count


@once_per_tensor
def _simplified(mask: Tensor, queries: int, keys: int, causal: bool, forward_pass: int) -> Masking:
    future = causal_mask(queries, keys, mask.device)[None, None]
    hidden = mask.bool() | future if causal else mask[(None,) * (4 - mask.dim())].bool().clone()
    # Worth one wait for the device: causal kernels skip half the work, and read no mask.
    if hidden.shape[2] == queries and bool((hidden == future).all()):
        return Masking(True, None)
    return Masking(False, hidden)
