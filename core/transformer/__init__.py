"""Mirrors megatron.core.transformer."""

from megatron_npu.core.transformer import dot_product_attention, mlp, transformer_config
from megatron_npu.patching import Patcher


def patch_transformer(patcher: Patcher) -> None:
    transformer_config.patch(patcher)
    dot_product_attention.patch(patcher)
    mlp.patch(patcher)
