"""Selective recomputation of activations, without Transformer Engine or a C++ compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from megatron_npu import compat
from megatron_npu.features import micro_batch
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases

if TYPE_CHECKING:
    from megatron.core.activation_policy.recompute.checkpointing import CheckpointWithoutOutput


def checkpoint(
    original: Callable[..., Any], function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Checkpoint `function`, with a view in the place of any parameter that it returns."""

    def returning_no_parameter(*inputs: Any) -> Any:
        # An MLP returns its bias, and autograd would make the checkpoint that parameter's history.
        return tree_map_only(nn.Parameter, lambda bias: bias.view_as(bias), function(*inputs))

    return original(micro_batch.remembering(returning_no_parameter), *args, **kwargs)


def init_without_fp8(
    original: Callable[..., None], self: CheckpointWithoutOutput, *args: Any, **kwargs: Any
) -> None:
    """Turn fp8 off for good. Megatron tests the flag against None, so False counts as on."""
    original(self, *args, **kwargs)
    self.fp8 = False


def _refill(discarded: Tensor, recomputed: Tensor) -> None:
    # Write to the storage, so that every view sees the data and autograd sees no write.
    storage = discarded.untyped_storage()
    storage.resize_(recomputed.untyped_storage().nbytes())
    storage.copy_(recomputed.untyped_storage())


def get_share_storage() -> Callable[[Tensor, Tensor], None]:
    """Return the function that refills a discarded output, which Megatron would compile in C++."""
    return _refill


def patch(patcher: Patcher) -> None:
    module = compat.installed_path("megatron.core.activation_policy.recompute.checkpointing")
    patcher.wrap(
        f"{module}.checkpoint",
        checkpoint,
        why="Recomputing an MLP that has a bias never ends, and a router needs its own padding",
    )
    patcher.wrap(
        f"{module}.CheckpointWithoutOutput.__init__",
        init_without_fp8,
        why="Recomputing a norm takes fp8=False for fp8, and calls TE",
        releases=Releases(since="0.13"),
    )
    patcher.replace(
        f"{module}._get_share_storage",
        get_share_storage,
        why="Recomputing a norm compiles a C++ extension",
        releases=Releases(since="0.17"),
    )
