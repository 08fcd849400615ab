"""Mirrors megatron.core.activation_policy."""
