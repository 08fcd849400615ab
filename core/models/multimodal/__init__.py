"""Mirrors megatron.core.models.multimodal."""
