"""The block of a pipeline stage's layers: how many it has, its final norm and its forward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron_npu import compat
from megatron_npu.core.extensions.transformer_engine import layers as te_layers
from megatron_npu.features import recomputed_layers, uneven_stages
from megatron_npu.features.summary import Summary, summary_of
from megatron_npu.ops.cache import one_forward_pass
from megatron_npu.patching import Patcher

if TYPE_CHECKING:
    from megatron.core.transformer import ModuleSpec, TransformerConfig
    from megatron.core.transformer.transformer_block import TransformerBlock


def get_block_submodules(
    original: Callable[..., Any],
    config: TransformerConfig,
    spec: ModuleSpec,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """End a block of Transformer Engine's layers in its norm, which has one more checkpoint key."""
    block = original(config, spec, *args, **kwargs)
    attention = getattr(getattr(spec, "submodules", None), "self_attention", None)
    core_attention = getattr(getattr(attention, "submodules", None), "core_attention", None)
    if core_attention is te_layers.TEDotProductAttention:
        block.layer_norm = te_layers.TENorm
    return block


def get_num_layers_to_build(
    original: Callable[..., int],
    config: TransformerConfig,
    vp_stage: int | None = None,
    pp_rank: int | None = None,
) -> int:
    """Return how many layers a stage has, by `num_layer_list` if that is set."""
    if uneven_stages.is_on(config):
        return uneven_stages.layers_in_stage(config, pp_rank)
    return original(config, **compat.stage_keywords(original, vp_stage, pp_rank))


def forward(
    summary: Summary,
    original: Callable[..., Any],
    self: TransformerBlock,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run the layers, which share what they read from masks and lengths, and log the summary."""
    vp_stage = compat.virtual_stage(getattr(self, "vp_stage", None))
    with one_forward_pass(), recomputed_layers.in_stage(self.config, vp_stage):
        return summary.after(original, self, *args, **kwargs)


def patch(patcher: Patcher) -> None:
    module = "megatron.core.transformer.transformer_block"
    patcher.wrap(
        f"{module}._get_block_submodules",
        get_block_submodules,
        why="The final norm after TE layers has TE's checkpoint keys",
    )
    patcher.wrap(
        f"{module}.get_num_layers_to_build",
        get_num_layers_to_build,
        why="Uneven pipeline stages by --num-layer-list",
    )
    patcher.wrap(
        f"{module}.TransformerBlock.forward",
        functools.partial(forward, summary_of(patcher)),
        why="Layers read masks and lengths once per pass, recomputed layers may be counted per "
        "rank, and the first pass logs what ran",
    )
