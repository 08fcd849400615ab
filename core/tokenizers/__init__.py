"""Mirrors megatron.core.tokenizers."""
