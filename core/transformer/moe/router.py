"""The router is Megatron's, with a switch for its jitter and its z-loss in fp32."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from megatron_npu.patching import Patcher
from megatron_npu.settings import options


def apply_input_jitter(original: Callable[..., Tensor], self: Any, input: Tensor) -> Tensor:
    return original(self, input) if options.value(self.config, "input_jitter") else input


def z_loss_func(
    original: Callable[..., Tensor], logits: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    return original(logits.float(), *args, **kwargs)


def patch(patcher: Patcher) -> None:
    package = "megatron.core.transformer.moe"
    patcher.wrap(
        f"{package}.router.TopKRouter.apply_input_jitter",
        apply_input_jitter,
        why="The router's jitter can be switched off",
    )
    patcher.wrap(f"{package}.moe_utils.z_loss_func", z_loss_func, why="The z-loss in fp32")
