"""The router, which is Megatron's with a switch for its jitter and losses that skip padding."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from megatron_npu.features import balancing, expert_groups, fixed_routing
from megatron_npu.patching import Patcher
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.transformer.moe.router import TopKRouter


def apply_input_jitter(original: Callable[..., Tensor], self: TopKRouter, input: Tensor) -> Tensor:
    """Add noise to the router's input, unless the option `input_jitter` is off."""
    return original(self, input) if options.value(self.config, "input_jitter") else input


def routing(
    original: Callable[..., balancing.Routes],
    self: TopKRouter,
    logits: Tensor,
    padding_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> balancing.Routes:
    """Choose each token's experts, and attach the router's losses."""
    if args:  # only hash routing takes more, and Megatron passes that by keyword
        return original(self, logits, padding_mask, *args, **kwargs)
    if padding_mask is not None:
        kwargs["padding_mask"] = padding_mask
    with expert_groups.scored_as_in(self.config):
        probs, routing_map = balancing.route(original, self, logits, **kwargs)
    if options.value(self.config, "fix_router"):
        return fixed_routing.in_turn(probs, self.topk)
    return probs, routing_map


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.transformer.moe.router.TopKRouter.routing",
        routing,
        why="Padding and the parallel layout would enter the router's losses and its expert bias",
    )
    patcher.wrap(
        "megatron.core.transformer.moe.router.TopKRouter.apply_input_jitter",
        apply_input_jitter,
        why="The router's jitter can be switched off",
    )
