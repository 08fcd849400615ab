"""LoRA: y = Wx + (alpha / r) BAx, with W frozen. A and B join the layer that holds W."""

from megatron_npu.features.lora import layers, models
from megatron_npu.patching import Patcher


def patch_lora(patcher: Patcher) -> None:
    layers.patch(patcher)
    models.patch(patcher)
