"""Kimi-K2."""

from megatron_npu.checkpoints.huggingface.families.deepseek_v3 import DeepSeekV3


class KimiK2(DeepSeekV3):
    """DeepSeek-V3 under another name, which Transformers does not know."""

    model_type = "kimi_k2"
    parsed_as = "deepseek_v3"


FAMILY = KimiK2(order=22)
