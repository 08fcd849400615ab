"""Mirrors megatron.core.dist_checkpointing.strategies."""
