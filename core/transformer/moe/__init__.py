"""Mirrors megatron.core.transformer.moe."""
