"""Shard a model and its optimizer with PyTorch's FSDP1 or FSDP2."""
