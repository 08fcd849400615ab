"""Mirrors megatron.core.models.vision."""
