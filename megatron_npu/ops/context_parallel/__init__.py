"""Attention over sequences that are split among ranks. `megatron_npu.ops.packing` says how.

Each form takes a rank's own query, key and value, and a spec without lengths.
"""

from megatron_npu.ops.context_parallel.all_gather import all_gather_attention
from megatron_npu.ops.context_parallel.ring import ring_attention
from megatron_npu.ops.context_parallel.ulysses import ulysses_attention

__all__ = ["all_gather_attention", "ring_attention", "ulysses_attention"]
