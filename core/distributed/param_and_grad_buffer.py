"""DDP's groups of buckets, which sit out an all-gather of the other kind of parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron_npu.features import param_gather
from megatron_npu.patching import Patcher

if TYPE_CHECKING:
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup


def start_param_sync(
    original: Callable[..., None], self: _ParamAndGradBucketGroup, *args: Any, **kwargs: Any
) -> None:
    """Start to all-gather this group's parameters, if their kind is wanted."""
    if param_gather.is_wanted(self.params):
        original(self, *args, **kwargs)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.distributed.param_and_grad_buffer._ParamAndGradBucketGroup.start_param_sync",
        start_param_sync,
        why="The dense and the expert optimizer would each gather every bucket",
    )
