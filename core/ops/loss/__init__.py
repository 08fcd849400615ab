"""Mirrors megatron.core.ops.loss."""
