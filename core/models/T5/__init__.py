"""Mirrors megatron.core.models.T5."""
