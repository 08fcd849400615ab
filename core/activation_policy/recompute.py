"""Selective recomputation without Transformer Engine or a compiler."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def checkpoint(
    original: Callable[..., Any], function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    def returning_no_parameter(*inputs: Any) -> Any:
        # An MLP returns its bias, and autograd would make the checkpoint that parameter's history.
        return tree_map_only(nn.Parameter, lambda bias: bias.view_as(bias), function(*inputs))

    return original(returning_no_parameter, *args, **kwargs)


def init_without_fp8(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    self.fp8 = False


def _refill(discarded: Tensor, recomputed: Tensor) -> None:
    # Below the tensor, so that every view sees the data and autograd sees no write.
    storage = discarded.untyped_storage()
    storage.resize_(recomputed.untyped_storage().nbytes())
    storage.copy_(recomputed.untyped_storage())


def get_share_storage() -> Callable[[Tensor, Tensor], None]:
    return _refill


def patch_recomputation(patcher: Patcher) -> None:
    moved = patcher.release in Releases(since="0.21")
    home = "activation_policy.recompute.checkpointing" if moved else "tensor_parallel.random"
    patcher.wrap(
        f"megatron.core.{home}.checkpoint",
        checkpoint,
        why="Recomputing an MLP that has a bias never ends",
    )
    patcher.wrap(
        f"megatron.core.{home}.CheckpointWithoutOutput.__init__",
        init_without_fp8,
        why="Recomputing a norm takes fp8=False for fp8, and calls TE",
        releases=Releases(since="0.13"),
    )
    patcher.replace(
        f"megatron.core.{home}._get_share_storage",
        get_share_storage,
        why="Recomputing a norm compiles a C++ extension",
        releases=Releases(since="0.17"),
    )
