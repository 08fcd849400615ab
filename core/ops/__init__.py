"""Mirrors megatron.core.ops."""
