"""--enable-high-availability: each optimizer shard lives on two ranks, so one may be lost."""

from megatron_npu.features.availability.run import start, watching

__all__ = ["start", "watching"]
