"""Mirrors megatron.core.models.gpt.heterogeneous."""
