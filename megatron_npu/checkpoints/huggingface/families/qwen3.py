"""The dense models of Qwen3."""

from collections.abc import Mapping
from typing import ClassVar

from megatron_npu.checkpoints.huggingface.families._llama_like import (
    ATTENTION_BIAS,
    FIELDS,
    FIXED_ARGUMENTS,
    LlamaLike,
)


class Qwen3(LlamaLike):
    """Llama with a norm on each head's query and key, and under the same names."""

    model_type = "qwen3"
    class_name = "Qwen3ForCausalLM"
    fixed_arguments = FIXED_ARGUMENTS | {"qk_layernorm": True}
    fields = FIELDS | ATTENTION_BIAS
    required_values: ClassVar[Mapping[str, object]] = {"use_sliding_window": False}


FAMILY = Qwen3(order=3)
