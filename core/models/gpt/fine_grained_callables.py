"""The parts into which the combined 1F1B schedule cuts a layer, in the place of its `forward`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron_npu import compat
from megatron_npu.features import micro_batch, recomputation
from megatron_npu.patching import Patcher

if TYPE_CHECKING:
    from megatron.core.transformer.transformer_layer import TransformerLayer


def build_callables(original: Callable[..., Any], layer: TransformerLayer) -> Any:
    """Bind each part to its micro-batch, which a recomputation needs, and let it drop outputs."""
    parts, weight_gradients = original(layer)
    bound = [
        part and micro_batch.remembering(recomputation.dropping_in(layer, part)) for part in parts
    ]
    return bound, weight_gradients


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.models.gpt.fine_grained_callables.build_transformer_layer_callables",
        build_callables,
        why="The router needs its own padding, and --recompute-norm and its like must still work",
        releases=compat.HAS_COMBINED_1F1B,
    )
