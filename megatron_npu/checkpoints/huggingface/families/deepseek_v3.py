"""DeepSeek-V3, V3.1 and R1."""

from typing import ClassVar

from megatron_npu.checkpoints.huggingface.families._deepseek_like import DeepSeekV3Like
from megatron_npu.checkpoints.huggingface.families._latent_attention import LatentAttention


class DeepSeekV3(LatentAttention, DeepSeekV3Like):
    """MLA, with the experts and the MTP layers of `DeepSeekV3Like`."""

    model_type = "deepseek_v3"
    class_name = "DeepseekV3ForCausalLM"
    required_values: ClassVar = {
        "attention_bias": False,
        "moe_layer_freq": 1,
        "rope_interleave": True,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }


FAMILY = DeepSeekV3(order=21)
