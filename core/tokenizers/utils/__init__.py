"""Mirrors megatron.core.tokenizers.utils."""
