"""The process groups behind `megatron_npu.mixed_layout`."""
