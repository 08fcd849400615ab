"""The name under which checkpoints hold the statistics of adaptive clipping."""

from megatron_npu.features.clipping import STATISTICS

__all__ = ["STATISTICS"]
