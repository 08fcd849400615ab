"""One file per operator: its torch_npu call, its PyTorch form, and when each applies."""
