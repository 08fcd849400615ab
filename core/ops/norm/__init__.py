"""Mirrors megatron.core.ops.norm, which was spread over fusions/ and transformer/ before 0.21."""

from megatron_npu.core.ops.norm import fused_layer_norm, torch_norm
from megatron_npu.patching import Patcher


def patch_norms(patcher: Patcher) -> None:
    """Run LayerNorm and RMSNorm on our operators."""
    torch_norm.patch(patcher)
    fused_layer_norm.patch(patcher)
