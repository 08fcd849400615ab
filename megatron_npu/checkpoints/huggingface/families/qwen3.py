"""The dense models of Qwen3."""

from megatron_npu.checkpoints.huggingface.families._llama_like import (
    ATTENTION_BIAS,
    FIELDS,
    FIXED_ARGUMENTS,
)
from megatron_npu.checkpoints.huggingface.families._qwen import Qwen


class Qwen3(Qwen):
    """Llama with a norm of each head's query and key."""

    model_type = "qwen3"
    class_name = "Qwen3ForCausalLM"
    fixed_arguments = FIXED_ARGUMENTS | {"qk_layernorm": True}
    fields = FIELDS | ATTENTION_BIAS


FAMILY = Qwen3(order=3)
