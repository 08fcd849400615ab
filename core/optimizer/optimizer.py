"""The chained and the mixed-precision optimizers."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import merge
from torch import Tensor

from megatron_npu.ops import flat
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases

_SET_UP = ("wd_mult", "lr_mult", "is_decoupled_lr", "max_lr", "min_lr")


def count_zeros(original: Callable[[Any], int], self: Any) -> int:
    return original(self) if self.config.log_num_zeros_in_grad else 0


def scale_loss(original: Callable[..., Tensor], self: Any, loss: Tensor) -> Tensor:
    members = getattr(self, "chained_optimizers", None) or [self]
    if getattr(members[0], "grad_scaler", "unknown") is None:
        return torch.atleast_1d(loss)  # the shape of the product
    return original(self, loss)


def copy_tensors(this: list[Tensor], that: list[Tensor], overflow_buf: Any = None) -> None:
    flat.copy_(that, this)


def load_state_dict(original: Callable[..., None], self: Any, state_dict: Any) -> None:
    """Resume with expert parallelism what was saved without it, or the reverse.

    A torch_dist checkpoint then gives the tensors in our chain's form, and the rest in its own.
    """
    if isinstance(state_dict, dict):
        numbered = {key: value for key, value in state_dict.items() if isinstance(key, int)}
        named = {key: value for key, value in state_dict.items() if key not in numbered}
        members = self.chained_optimizers
        if numbered and named and len(members) == 1:
            state_dict = _completed(members[0], named, list(numbered.values()))
        elif numbered and named:
            state_dict = {i: _completed(m, numbered[i], [named]) for i, m in enumerate(members)}
    original(self, state_dict)


def _completed(member: Any, tensors: dict[Any, Any], settings: list[dict[Any, Any]]) -> Any:
    saved = [group for state in settings for group in _inner(state)["param_groups"]]
    state = copy.deepcopy(settings[0])
    _inner(state)["param_groups"] = [_like(group, saved) for group in member.param_groups]
    return merge(state, tensors)


def _inner(state: dict[Any, Any]) -> dict[Any, Any]:
    return state.get("optimizer", state)  # the fp32 optimizer saves torch's state as it is


def _like(own: dict[str, Any], saved: list[dict[str, Any]]) -> dict[str, Any]:
    """The saved group that is set up most like ours, as a group of our kind."""
    closest = max(saved, key=lambda group: [group.get(key) == own.get(key) for key in _SET_UP])
    return closest | {"is_expert_parallel": own["is_expert_parallel"]}


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.optimizer.optimizer.MegatronOptimizer.scale_loss",
        scale_loss,
        why="In bf16 the loss and its gradient are multiplied by 1",
    )
    patcher.replace(
        "megatron.core.optimizer.optimizer._multi_tensor_copy_this_to_that",
        copy_tensors,
        why="Small weights are copied from their main copies together",
    )
    patcher.wrap(
        "megatron.core.optimizer.optimizer.ChainedOptimizer.load_state_dict",
        load_state_dict,
        why="Optimizer state moves between one expert-parallel rank and several",
    )
    patcher.wrap(
        "megatron.core.optimizer.optimizer.ChainedOptimizer.count_zeros",
        count_zeros,
        why="Count zero gradients only under --log-num-zeros-in-grad",
        releases=Releases(before="0.13"),
    )
