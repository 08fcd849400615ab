"""Mirrors megatron.training.config."""
