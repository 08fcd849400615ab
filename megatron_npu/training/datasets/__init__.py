"""Mirrors megatron.training.datasets."""
