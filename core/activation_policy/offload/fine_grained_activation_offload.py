"""Megatron's fine-grained offloading of activations to pinned host memory, off CUDA too."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from megatron_npu import compat
from megatron_npu.patching import ModuleOverlay, Patcher
from megatron_npu.releases import Releases

if TYPE_CHECKING:
    from megatron.core.activation_policy.offload.fine_grained_activation_offload import (
        ChunkOffloadHandler,
    )


def is_on_the_device(device_type: str) -> Callable[[Tensor], bool]:
    def can_manage(tensor: Tensor) -> bool:
        return type(tensor) is Tensor and tensor.device.type == device_type

    return can_manage


def needs_offloading(
    original: Callable[..., bool], self: ChunkOffloadHandler, tensor: Tensor
) -> bool:
    """Leave masks and views of weights on the device, where they stay whether copied or not."""
    is_a_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
    return tensor.is_floating_point() and not is_a_weight and original(self, tensor)


def bulk_offload(
    original: Callable[..., None],
    self: ChunkOffloadHandler,
    name: str,
    forced_released_tensors: list[Tensor],
) -> None:
    """Offload a group, and leave its tensors to be freed when nothing refers to them.

    Megatron empties their storage. Our operators save views where Transformer Engine's save copies,
    so an operator outside the group may still need it.
    """
    _after_the_reloads(self)
    original(self, name, [])


def bulk_offload_the_last(
    original: Callable[..., None], self: ChunkOffloadHandler, forced_released_tensors: list[Tensor]
) -> None:
    """The same, in the releases that do not name the group."""
    _after_the_reloads(self)
    original(self, [])


def _after_the_reloads(handler: ChunkOffloadHandler) -> None:
    """A host buffer returns to the pool when its reload is launched, which may not have run yet."""
    handler.d2h_stream.wait_stream(handler.h2d_stream)


def finish_all_groups(self: ChunkOffloadHandler, name: str | None = None) -> bool:
    """Whether a micro-batch's forward pass through this stage has no such group left.

    Megatron also says so if nothing waits to be reloaded. That misleads it on a stage with one
    layer, whose first group it may have kept on the device.
    """
    return self.find_next_group(name) is None


def tensor_pop(original: Callable[..., Tensor], self: ChunkOffloadHandler, tensor_tag: Any) -> Any:
    """Return a saved tensor, after the copies that brought it to the host and back.

    Megatron waits for a prefetch only on the stream on which the group ends, and else not at all.
    """
    if not isinstance(tensor_tag, Tensor):
        group, stream = self.offload_groups[tensor_tag[0] - 1], torch.cuda.current_stream()
        if isinstance(group._tensors[tensor_tag], tuple):  # still on the host
            group.wait_offload_event(stream)
        else:
            group.wait_reload_event(stream)
    return original(self, tensor_tag)


def _event(*, external: bool = False, **settings: Any) -> torch.cuda.Event:
    """Only CUDA graphs use an external event."""
    return torch.cuda.Event(**settings)


def patch(patcher: Patcher) -> None:
    module = compat.installed_path(
        "megatron.core.activation_policy.offload.fine_grained_activation_offload"
    )
    handler = f"{module}.ChunkOffloadHandler"
    patcher.rebind(
        f"{handler}._can_manage_tensor_for_offload",
        staticmethod(is_on_the_device(patcher.backend.name)),
        why="It tests for a CUDA device, and would offload nothing",
        releases=Releases(since="0.19"),
    )
    patcher.wrap(
        f"{handler}.tensor_need_offloading_checker",
        needs_offloading,
        why="Masks and weights are not worth a copy",
        releases=compat.OFFLOADS_ACTIVATIONS,
    )
    for wrapper, releases in (
        (bulk_offload, Releases(since="0.19")),
        (bulk_offload_the_last, Releases(since="0.16", before="0.19")),
    ):
        patcher.wrap(
            f"{handler}.bulk_offload",
            wrapper,
            why="It empties storage that others have saved, and reuses host buffers too early",
            releases=releases,
        )
    patcher.replace(
        f"{handler}.finish_all_groups",
        finish_all_groups,
        why="With one offloaded layer in a stage, it confuses the micro-batches",
        releases=compat.OFFLOADS_ACTIVATIONS,
    )
    patcher.wrap(
        f"{handler}.tensor_pop",
        tensor_pop,
        why="Backward may read a tensor before its copy has ended",
        releases=compat.OFFLOADS_ACTIVATIONS,
    )
    patcher.rebind(
        f"{module}.torch",
        ModuleOverlay(torch, cuda=ModuleOverlay(torch.cuda, Event=_event)),
        why="torch_npu has no external events",
        releases=Releases(since="0.19", before="0.21"),
    )
