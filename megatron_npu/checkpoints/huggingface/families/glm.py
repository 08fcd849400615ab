"""GLM-4-9B, as it was first published."""

from megatron_npu.checkpoints.huggingface.families._llama_like import (
    FIELDS,
    FIXED_ARGUMENTS,
    LlamaLike,
)


class Glm(LlamaLike):
    """RoPE turns neighbouring channels in a part of each head, and the MLP's gate is fused."""

    model_type = "glm"
    class_name = "GlmForCausalLM"
    fixed_arguments = FIXED_ARGUMENTS | {"rotary_interleaved": True}
    fields = FIELDS | {"add_qkv_bias": "attention_bias"}
    has_partial_rope = True
    fc1_names = ("mlp.gate_up_proj",)


FAMILY = Glm(order=15)
