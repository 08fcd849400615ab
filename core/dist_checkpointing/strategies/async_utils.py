"""The persistent worker that writes checkpoints, which gets its tensors on the host."""

from __future__ import annotations

import functools
import resource
from collections.abc import Callable
from typing import TYPE_CHECKING

from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases

if TYPE_CHECKING:
    from megatron.core.dist_checkpointing.strategies.async_utils import (
        AsyncRequest,
        PersistentAsyncCaller,
    )


def schedule_async_call(
    backend: str,
    original: Callable[..., None],
    self: PersistentAsyncCaller,
    async_req: AsyncRequest,
) -> None:
    """Copy a request's tensors to the host, and then hand it to the worker.

    Upstream shares the device's memory with the worker, which needs CUDA's IPC. The trainer waits
    for the copies either way.
    """
    if backend != "cuda" and async_req.async_fn and async_req.preload_fn:
        # Each tensor that is sent holds a file descriptor, and a model has over a thousand.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        if most != resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        rank, _, *rest = async_req.async_fn_args
        staged = [rank, async_req.preload_fn(), *rest]
        async_req = async_req._replace(async_fn_args=staged, preload_fn=None)
    original(self, async_req)


def patch(patcher: Patcher) -> None:
    module = "megatron.core.dist_checkpointing.strategies.async_utils"
    patcher.wrap(
        f"{module}.PersistentAsyncCaller.schedule_async_call",
        functools.partial(schedule_async_call, patcher.backend.name),
        why="The checkpoint worker gets copies on the host, and not the device's memory",
        releases=Releases(before="0.20"),
    )
