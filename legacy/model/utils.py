"""The function from which legacy's layers get their norms."""

from __future__ import annotations

from typing import TYPE_CHECKING

from megatron_npu.layers.norms import Norm
from megatron_npu.patching import Patcher

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig


def get_norm(config: TransformerConfig) -> Norm:
    """Build the norm that the config names, as core's layers do."""
    return Norm(config, config.hidden_size, config.layernorm_epsilon)


def patch(patcher: Patcher) -> None:
    patcher.replace(
        "megatron.legacy.model.utils.get_norm",
        get_norm,
        why="The core overlay's fused norms, with --add-rmsnorm-offset",
    )
