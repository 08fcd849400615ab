"""Mirrors megatron.core.tensor_parallel."""

from megatron_npu.core.tensor_parallel import inference_layers, layers, random
from megatron_npu.patching import Patcher


def patch_tensor_parallel(patcher: Patcher) -> None:
    """Patch the random numbers, the embedding and the parallel linear layers."""
    random.patch(patcher)
    layers.patch(patcher)
    inference_layers.patch(patcher)
