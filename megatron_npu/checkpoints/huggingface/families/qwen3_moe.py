"""The MoE models of Qwen3."""

from typing import ClassVar

from megatron_npu.checkpoints.huggingface.families._qwen import MOE_FIELDS, QwenMoe
from megatron_npu.checkpoints.huggingface.families.qwen3 import Qwen3


class Qwen3Moe(Qwen3, QwenMoe):
    """Qwen3 with experts. A window is for all layers."""

    model_type = "qwen3_moe"
    class_name = "Qwen3MoeForCausalLM"
    fields = Qwen3.fields | MOE_FIELDS
    required_values: ClassVar = {"use_qk_norm": True}
    windows: ClassVar = "all"


FAMILY = Qwen3Moe(order=4)
