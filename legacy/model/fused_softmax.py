"""Legacy's copy of the fused softmax, which gets the same replacements as core's."""

from megatron_npu.core.fusions import fused_softmax
from megatron_npu.patching import Patcher


def patch(patcher: Patcher) -> None:
    fused_softmax.patch(patcher, "megatron.legacy.model.fused_softmax")
