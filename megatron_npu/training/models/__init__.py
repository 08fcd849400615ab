"""Mirrors megatron.training.models."""
