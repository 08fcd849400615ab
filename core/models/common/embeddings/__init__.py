"""Mirrors megatron.core.models.common.embeddings."""
