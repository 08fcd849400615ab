"""Qwen2 and Qwen2.5."""

from megatron_npu.checkpoints.huggingface.families._llama_like import FIELDS, FIXED_ARGUMENTS
from megatron_npu.checkpoints.huggingface.families._qwen import Qwen


class Qwen2(Qwen):
    """Llama with biases on Q, K and V, and under the same names."""

    model_type = "qwen2"
    class_name = "Qwen2ForCausalLM"
    fixed_arguments = FIXED_ARGUMENTS | {"add_qkv_bias": True}
    fields = FIELDS


FAMILY = Qwen2(order=2)
