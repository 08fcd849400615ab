"""MLA in its absorbed form, which sparse attention is built on."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from megatron_npu import compat
from megatron_npu.core.extensions import transformer_engine
from megatron_npu.features import param_gather
from megatron_npu.features.offload import activations
from megatron_npu.patching import Patcher


def forward(
    original: Callable[..., Any], self: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Run the layer once all its parameters are gathered, and offload it if that is asked for."""
    param_gather.wait_for(self)
    return activations.of_whole_attention(
        self, lambda x: original(self, x, *args, **kwargs), hidden_states
    )


def patch(patcher: Patcher) -> None:
    module = "megatron.core.transformer.experimental_attention_variant.absorbed_mla"
    patcher.supply(
        module,
        {"TELinear": transformer_engine.LAYERS["TELinear"]},
        if_used=transformer_engine.LAYERS,
        why="It tells layers apart by TE's classes",
        releases=compat.HAS_ATTENTION_VARIANTS,
    )
    patcher.wrap(
        f"{module}.AbsorbedMLASelfAttention.forward",
        forward,
        why="It offloads nothing, and reads a weight for which DDP would not wait",
        releases=compat.HAS_ATTENTION_VARIANTS,
    )
