"""Stage a checkpoint's tensors on the host, so that training may go on while they are written."""

import functools
from collections.abc import Callable
from typing import Any

from torch.distributed.checkpoint import filesystem

from megatron_npu import compat
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def preload_tensors(write_buckets: list[Any], non_blocking: bool = True) -> list[Any]:
    """Copy the tensors to the host and wait for it, even those that are there already.

    The next step writes to the originals while the copies are being saved.
    """
    return [
        (path, key, (objects, [(item, tensor.to("cpu", copy=True)) for item, tensor in tensors]))
        for path, key, (objects, tensors) in write_buckets
    ]


def _write_item() -> Callable[..., Any]:
    """Return torch's function, with a default for the parameter that it gained in 2.8."""
    if not compat.needs_serialization_format(filesystem._write_item):
        return filesystem._write_item
    default = filesystem.SerializationFormat.TORCH_SAVE
    return functools.partial(filesystem._write_item, serialization_format=default)


def patch(patcher: Patcher) -> None:
    module = "megatron.core.dist_checkpointing.strategies.filesystem_async"
    patcher.replace(
        f"{module}.FileSystemWriterAsync.preload_tensors",
        preload_tensors,
        why="An asynchronous save must not see the next step's values",
        releases=Releases(before="0.20"),
    )
    patcher.supply(
        module,
        {"_write_item": _write_item()},
        why="Saving torch_dist fails on a newer torch",
        releases=Releases(before="0.13"),
    )
