"""Mirrors megatron.core.transformer.experimental_attention_variant."""
