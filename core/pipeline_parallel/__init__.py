"""Mirrors megatron.core.pipeline_parallel."""
