"""Mirrors megatron.core.transformer."""

from megatron_npu.core.transformer import (
    dot_product_attention,
    mlp,
    module,
    multi_latent_attention,
    multi_token_prediction,
    sublayers,
    summary,
    transformer_block,
    transformer_config,
    transformer_layer,
)
from megatron_npu.patching import Patcher


def patch_transformer(patcher: Patcher) -> None:
    transformer_config.patch(patcher)
    module.patch(patcher)
    dot_product_attention.patch(patcher)
    multi_latent_attention.patch(patcher)
    multi_token_prediction.patch(patcher)
    mlp.patch(patcher)
    transformer_layer.patch(patcher)
    sublayers.patch(patcher)
    transformer_block.patch(patcher)
    summary.patch(patcher)
