"""Mistral."""

from megatron_npu.checkpoints.huggingface.families._llama_like import FIELDS, LlamaLike


class Mistral(LlamaLike):
    """Llama, optionally with a sliding window."""

    model_type = "mistral"
    class_name = "MistralForCausalLM"
    fields = FIELDS
    windows = "all"


FAMILY = Mistral(order=10)
