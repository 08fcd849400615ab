"""Mirrors megatron.legacy.model."""
