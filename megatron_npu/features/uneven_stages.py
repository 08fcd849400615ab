"""Pipeline stages with the numbers of layers that `num_layer_list` gives."""

from __future__ import annotations

from typing import TYPE_CHECKING

from megatron.core import parallel_state

from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig


def is_on(config: TransformerConfig) -> bool:
    """Whether `num_layer_list` places the layers, and not one of Megatron's own settings."""
    return options.value(config, "num_layer_list") is not None


def layers_in_stage(config: TransformerConfig, stage: int | None) -> int:
    """Count the layers of a stage. None means this rank's stage."""
    return options.value(config, "num_layer_list")[_or_own(stage)]


def layers_before_stage(config: TransformerConfig, stage: int | None) -> int:
    """Count the layers of all the stages before one. None means this rank's stage."""
    return sum(options.value(config, "num_layer_list")[: _or_own(stage)])


def _or_own(stage: int | None) -> int:
    return parallel_state.get_pipeline_model_parallel_rank() if stage is None else stage
