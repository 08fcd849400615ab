"""MindSpeed-LLM's flags: each is spelt Megatron's way, accepted with a notice, or refused."""
