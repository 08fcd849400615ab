"""Qwen2 and Qwen2.5."""

from typing import ClassVar

from megatron_npu.checkpoints.huggingface.families._llama_like import (
    FIELDS,
    FIXED_ARGUMENTS,
    LlamaLike,
)


class Qwen2(LlamaLike):
    """Llama with biases on Q, K and V, and under the same names."""

    model_type = "qwen2"
    class_name = "Qwen2ForCausalLM"
    fixed_arguments = FIXED_ARGUMENTS | {"add_qkv_bias": True}
    fields = FIELDS
    required_values: ClassVar = {"use_sliding_window": False}


FAMILY = Qwen2(order=2)
