"""Mirrors megatron.core.fusions."""

from megatron_npu.core.fusions import fused_bias_gelu, fused_bias_swiglu, fused_softmax
from megatron_npu.patching import Patcher


def patch_fusions(patcher: Patcher) -> None:
    """Run Megatron's fused softmax, SwiGLU and GELU on our operators."""
    fused_softmax.patch(patcher)
    fused_bias_swiglu.patch(patcher)
    fused_bias_gelu.patch(patcher)
