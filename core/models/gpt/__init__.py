"""Mirrors megatron.core.models.gpt."""
