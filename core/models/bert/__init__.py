"""Mirrors megatron.core.models.bert."""
