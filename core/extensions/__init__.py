"""Mirrors megatron.core.extensions."""
