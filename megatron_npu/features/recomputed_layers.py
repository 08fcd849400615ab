"""Which layers are recomputed, whole or in their MLP.

Megatron counts them from the start of each virtual stage. With
`enable_recompute_layers_per_pp_rank` the count is for a whole pipeline rank: first come the first
layers of all its virtual stages, then their second layers, and so on.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from torch import nn

from megatron_npu.patching import shadowing
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_layer import TransformerLayer


def place_of(config: TransformerConfig, number_in_stage: int, vp_stage: int | None) -> int:
    """Return a layer's place, from 1, in the order in which layers are chosen."""
    if (stages := _stages_counted_together(config)) == 1:
        return number_in_stage
    return (number_in_stage - 1) * stages + (vp_stage or 0) + 1


def first_layers(config: TransformerConfig) -> int:
    """Return the number of places whose layers are recomputed by block, or in their MLP."""
    mlps = options.value(config, "recompute_mlp_num_layers") or 0
    return max(config.recompute_num_layers if _is_by_block(config) else 0, mlps)


def in_stage(config: TransformerConfig, vp_stage: int | None) -> AbstractContextManager[None]:
    """Show Megatron this virtual stage's share of the layers that are recomputed by block."""
    if (stages := _stages_counted_together(config)) == 1 or not _is_by_block(config):
        return nullcontext()
    if share := len(range(vp_stage or 0, config.recompute_num_layers, stages)):
        return shadowing(config, recompute_num_layers=share)
    return shadowing(config, recompute_granularity=None)


def mark(layer: TransformerLayer, place: int) -> None:
    """Have a layer recompute its MLP if that is its lot, and offload nothing that is recomputed."""
    config = layer.config
    if config.recompute_granularity == "full" and (
        not _is_by_block(config) or place <= config.recompute_num_layers
    ):
        _offload_nothing(layer)
    elif place <= (options.value(config, "recompute_mlp_num_layers") or 0):
        _offload_nothing(layer.mlp)
        if hasattr(layer.mlp, "moe_layer_recompute"):
            layer.mlp.moe_layer_recompute = True
        else:
            layer.recompute_mlp = True


def _offload_nothing(module: nn.Module) -> None:
    """Megatron's offloading expects each part of a layer to run forward once."""
    for part in module.modules():
        switches = [name for name, value in vars(part).items() if value is True]
        vars(part).update({name: False for name in switches if name.startswith("offload_")})


def _is_by_block(config: TransformerConfig) -> bool:
    return (config.recompute_granularity, config.recompute_method) == ("full", "block")


def _stages_counted_together(config: TransformerConfig) -> int:
    if not options.value(config, "enable_recompute_layers_per_pp_rank"):
        return 1
    return config.virtual_pipeline_model_parallel_size or 1
