"""Mirrors megatron.core.ssm.gated_delta_net."""
