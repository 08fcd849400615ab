"""PyTorch's two FSDPs, as the parts of `TorchFullyShardedDataParallel`."""
