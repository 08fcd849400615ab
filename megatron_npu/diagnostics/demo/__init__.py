"""`megatron-npu demo`: train a small GPT on bytes of text."""
