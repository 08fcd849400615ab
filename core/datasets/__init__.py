"""Mirrors megatron.core.datasets."""
