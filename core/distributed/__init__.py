"""Mirrors megatron.core.distributed."""
