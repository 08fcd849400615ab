"""Llama 1 to 3, and the many models that are published under its architecture."""

from typing import ClassVar

from megatron_npu.checkpoints.huggingface.families._llama_like import (
    ATTENTION_BIAS,
    FIELDS,
    LlamaLike,
)


class Llama(LlamaLike):
    """Its weights have the names that `LlamaLike` gives."""

    model_type = "llama"
    class_name = "LlamaForCausalLM"
    fields = FIELDS | ATTENTION_BIAS
    required_values: ClassVar = {"mlp_bias": False}


FAMILY = Llama(order=1)
