"""What a checkpoint holds, read and written without Megatron, a device or a process group."""
