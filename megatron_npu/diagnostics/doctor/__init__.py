"""The checks of `megatron-npu doctor`."""
