"""Each format on disk, read and written without Megatron."""
