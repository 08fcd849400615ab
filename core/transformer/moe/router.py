"""The router, which is Megatron's with a switch for its jitter."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from megatron_npu.patching import Patcher
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.transformer.moe.router import TopKRouter


def apply_input_jitter(original: Callable[..., Tensor], self: TopKRouter, input: Tensor) -> Tensor:
    """Add noise to the router's input, unless the option `input_jitter` is off."""
    return original(self, input) if options.value(self.config, "input_jitter") else input


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.transformer.moe.router.TopKRouter.apply_input_jitter",
        apply_input_jitter,
        why="The router's jitter can be switched off",
    )
