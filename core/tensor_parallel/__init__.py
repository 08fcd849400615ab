"""Mirrors megatron.core.tensor_parallel."""

from megatron_npu.core.tensor_parallel import layers, random
from megatron_npu.features import mc2
from megatron_npu.patching import Patcher


def patch_tensor_parallel(patcher: Patcher) -> None:
    random.patch(patcher)
    layers.patch(patcher)
    mc2.patch(patcher)
