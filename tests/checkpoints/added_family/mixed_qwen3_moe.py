"""A family for tests only: Qwen3-MoE under a name of its own."""

from megatron_npu.checkpoints.huggingface.families.qwen3_moe import Qwen3Moe


class MixedQwen3Moe(Qwen3Moe):
    model_type = "mixed_qwen3_moe"
    parsed_as = "qwen3_moe"


FAMILY = MixedQwen3Moe()
