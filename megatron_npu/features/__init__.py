"""What Megatron lacks, each feature whole in one place."""
