"""GLM-4.5, GLM-4.6 and GLM-4.7."""

from megatron_npu.checkpoints.huggingface.families._deepseek_like import MOE_FIELDS, DeepSeekV3Like
from megatron_npu.checkpoints.huggingface.families._llama_like import FIELDS


class Glm4Moe(DeepSeekV3Like):
    """DeepSeek-V3's experts and MTP layers, with grouped-query attention and partial RoPE."""

    model_type = "glm4_moe"
    class_name = "Glm4MoeForCausalLM"
    fields = FIELDS | MOE_FIELDS | {"add_qkv_bias": "attention_bias", "qk_layernorm": "use_qk_norm"}
    has_partial_rope = True


FAMILY = Glm4Moe(order=17)
