"""Outputs whose memory is freed after a layer's forward pass, and filled again for its backward.

Whatever has saved such an output, or a view of it, keeps that tensor. Only the storage under it is
emptied, so this works for any layer that consumes it.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

KINDS = NORM, ACTIVATION = "norm", "activation_function"


class _Offer(NamedTuple):
    storage: "weakref.ref[UntypedStorage]"  # which is gone if nothing has saved the output
    size: int
    compute: Callable[[], Tensor]


class _Layers(threading.local):
    """For each layer whose forward pass is running: the kinds that it drops, and the offers."""

    def __init__(self) -> None:
        self.running: list[tuple[Collection[str], list[_Offer]]] = []


_layers = _Layers()


def begin(kinds: Collection[str]) -> None:
    """Start a layer's forward pass. One that is itself recomputed in backward drops nothing."""
    is_kept = torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1
    _layers.running.append((kinds if is_kept else (), []))


def wants(kind: str) -> bool:
    return bool(_layers.running) and kind in _layers.running[-1][0] and torch.is_grad_enabled()


def offer(kind: str, output: Tensor, compute: Callable[[], Tensor], source: Tensor) -> None:
    """Say that `compute` gives `output` again, from `source`, if the running layer asks."""
    if not (wants(kind) and output.requires_grad and output.numel()):
        return
    storage = output.untyped_storage()
    if storage.data_ptr() != source.untyped_storage().data_ptr():
        compute = _under_the_same_autocast(compute, output.device.type)
        _layers.running[-1][1].append(_Offer(weakref.ref(storage), storage.nbytes(), compute))


def _under_the_same_autocast(compute: Callable[[], Tensor], device: str) -> Callable[[], Tensor]:
    dtype, is_enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    return torch.autocast(device, dtype)(compute) if is_enabled else compute


def end(outputs: Sequence[Tensor]) -> Callable[[], None]:
    """End a forward pass and free the memory. Return the function that fills it again.

    `outputs` stay as they are. If there are none, no backward pass follows, and nothing is freed.
    """
    _, offers = _layers.running.pop()
    saved = [offer for offer in offers if outputs and _may_empty(offer, outputs)]
    for offer in saved:
        offer.storage().resize_(0)  # type: ignore[union-attr]
    return functools.partial(_refill, saved)


def _may_empty(offer: _Offer, outputs: Sequence[Tensor]) -> bool:
    """Megatron's own selective recomputation may have emptied it already."""
    storage = offer.storage()
    is_whole = storage is not None and storage.nbytes() == offer.size
    return is_whole and all(storage is not output.untyped_storage() for output in outputs)


@torch.no_grad()
def _refill(offers: list[_Offer]) -> None:
    while offers:  # so that the inputs are let go, and a second backward pass finds them filled
        offer = offers.pop(0)
        if (storage := offer.storage()) is not None:
            storage.resize_(offer.size).copy_(offer.compute().untyped_storage())
