"""Mirrors megatron.core.transformer."""

from megatron_npu.core.transformer import (
    attention,
    dot_product_attention,
    mla_qk_norm_config,
    mlp,
    module,
    multi_latent_attention,
    multi_token_prediction,
    transformer_block,
    transformer_config,
    transformer_layer,
)
from megatron_npu.core.transformer.experimental_attention_variant import absorbed_mla, dsa
from megatron_npu.patching import Patcher


def patch_transformer(patcher: Patcher) -> None:
    """Patch the config, the attention, the MLP, the layer and the block."""
    transformer_config.patch(patcher)
    module.patch(patcher)
    attention.patch(patcher)
    dot_product_attention.patch(patcher)
    multi_latent_attention.patch(patcher)
    mla_qk_norm_config.patch(patcher)
    absorbed_mla.patch(patcher)
    dsa.patch(patcher)
    multi_token_prediction.patch(patcher)
    mlp.patch(patcher)
    transformer_layer.patch(patcher)
    transformer_block.patch(patcher)
