"""What ms-swift and verl import of MindSpeed, answered by megatron_npu. See `megatron-npu host`."""
