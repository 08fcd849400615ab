"""The chained and the mixed-precision optimizers, with fewer operations in a step."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from megatron.core.dist_checkpointing.dict_utils import merge
from torch import Tensor

from megatron_npu.features import clipping
from megatron_npu.ops import flat
from megatron_npu.patching import Patcher, shadowing
from megatron_npu.releases import Releases

if TYPE_CHECKING:
    from megatron.core.optimizer import ChainedOptimizer, MegatronOptimizer


# The settings by which a saved parameter group is matched with one of ours.
_SET_UP = ("wd_mult", "lr_mult", "is_decoupled_lr", "max_lr", "min_lr")


def step(original: Callable[[Any], Any], self: ChainedOptimizer) -> Any:
    """Take a step, under one of our rules for clipping if the optimizer has one."""
    return clipping.clipped_step(self) if clipping.has_own_rule(self) else original(self)


def count_zeros(original: Callable[[Any], int], self: ChainedOptimizer) -> int:
    """Count the gradients that are zero, but only if the count is logged."""
    return original(self) if self.config.log_num_zeros_in_grad else 0


def scale_loss(original: Callable[..., Tensor], self: MegatronOptimizer, loss: Tensor) -> Tensor:
    """Scale the loss, unless there is no loss scaler and the factor would be 1."""
    members = getattr(self, "chained_optimizers", None) or [self]
    if getattr(members[0], "grad_scaler", "unknown") is None:
        return torch.atleast_1d(loss)  # the shape that scaling would give it
    return original(self, loss)


def get_loss_scale(original: Callable[[Any], Tensor], self: MegatronOptimizer) -> Tensor:
    """Without a loss scaler the scale is a constant, which no log need read from the device."""
    scale = original(self)
    if getattr(self, "grad_scaler", None) is None:
        scale = scale.detach()
        vars(scale)["item"] = lambda: 1.0
    return scale


def copy_tensors(
    this: list[Tensor], that: list[Tensor], overflow_buf: Tensor | None = None
) -> None:
    """Copy each tensor of `this` to its partner in `that`, the small ones together."""
    flat.copy_(that, this)


def without_stubs(
    original: Callable[..., Any], self: ChainedOptimizer, *args: Any, **kwargs: Any
) -> Any:
    """Save or load the state of those members that have parameters.

    If only the experts are trained, as with LoRA on their layers alone, the first member has none.
    """
    members = [member for member in self.chained_optimizers if not member.is_stub_optimizer]
    with shadowing(self, chained_optimizers=members or self.chained_optimizers):
        return original(self, *args, **kwargs)


def load_state_dict(original: Callable[..., None], self: ChainedOptimizer, state_dict: Any) -> None:
    """Load the state of the members that have parameters, from any expert-parallel size."""
    without_stubs(functools.partial(_load_into_this_chain, original), self, state_dict)


def _load_into_this_chain(
    original: Callable[..., None], self: ChainedOptimizer, state_dict: Any
) -> None:
    """Load state that was saved without expert parallelism while we have it, or the reverse.

    Expert parallelism gives the experts an optimizer of their own, and a chain of several numbers
    its members' states. A torch_dist checkpoint then gives the tensors in the form of our chain,
    and the other settings in the form of the chain that saved it.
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


def _completed(
    member: MegatronOptimizer, tensors: dict[Any, Any], settings: list[dict[Any, Any]]
) -> Any:
    """Join one member's loaded tensors with the saved settings that suit its groups."""
    saved = [group for state in settings for group in _inner(state)["param_groups"]]
    state = copy.deepcopy(settings[0])
    _inner(state)["param_groups"] = [_like(group, saved) for group in member.param_groups]
    return merge(state, tensors)


def _inner(state: dict[Any, Any]) -> dict[Any, Any]:
    return state.get("optimizer", state)  # the fp32 optimizer saves torch's state as it is


def _like(own: dict[str, Any], saved: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the saved group that is most like `own`, with the expert flag of `own`."""
    closest = max(saved, key=lambda group: [group.get(key) == own.get(key) for key in _SET_UP])
    return closest | {"is_expert_parallel": own["is_expert_parallel"]}


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.optimizer.optimizer.ChainedOptimizer.step",
        step,
        why="adaptive_clip_grad_norm and clip_grad_async",
    )
    patcher.wrap(
        "megatron.core.optimizer.optimizer.MegatronOptimizer.scale_loss",
        scale_loss,
        why="In bf16 the loss and its gradient are multiplied by 1",
    )
    for optimizer in ("MixedPrecisionOptimizer", "FP32Optimizer"):
        patcher.wrap(
            f"megatron.core.optimizer.optimizer.{optimizer}.get_loss_scale",
            get_loss_scale,
            why="Logging a loss scale of 1 is a host sync",
        )
    patcher.replace(
        "megatron.core.optimizer.optimizer._multi_tensor_copy_this_to_that",
        copy_tensors,
        why="Small weights are copied from their main copies together",
    )
    for method in (
        "state_dict",
        "sharded_state_dict",
        "save_parameter_state",
        "load_parameter_state",
    ):
        patcher.wrap(
            f"megatron.core.optimizer.optimizer.ChainedOptimizer.{method}",
            without_stubs,
            why="Saving fails if only the experts are trained",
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
