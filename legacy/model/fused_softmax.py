"""Legacy's copy of the fused softmax, which gets the same replacements as core's."""

from megatron_npu.core.fusions.fused_softmax import (
    ScaledMaskedSoftmax,
    ScaledSoftmax,
    ScaledUpperTriangMaskedSoftmax,
    forward_fused_softmax,
    is_kernel_available,
)
from megatron_npu.patching import Patcher


def patch(patcher: Patcher) -> None:
    module = "megatron.legacy.model.fused_softmax"
    for function in (ScaledUpperTriangMaskedSoftmax, ScaledMaskedSoftmax, ScaledSoftmax):
        patcher.replace(
            f"{module}.{function.__name__}", function, why="Upstream calls a CUDA kernel"
        )
    patcher.replace(
        f"{module}.FusedScaleMaskSoftmax.is_kernel_available",
        is_kernel_available,
        why="The limits of npu_scaled_masked_softmax",
    )
    patcher.replace(
        f"{module}.FusedScaleMaskSoftmax.forward_fused_softmax",
        forward_fused_softmax,
        why="Fused softmax that honours the mask it is given",
    )
