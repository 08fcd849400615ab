"""DeepSeek-V2, V2.5 and V2-Lite."""

from typing import ClassVar

from megatron_npu.checkpoints.huggingface.families._deepseek_like import DeepSeekLike
from megatron_npu.checkpoints.huggingface.families._latent_attention import LatentAttention
from megatron_npu.checkpoints.huggingface.family import Config, ParsedConfig, refuse
from megatron_npu.settings.architecture import Architecture


class DeepSeekV2(LatentAttention, DeepSeekLike):
    """MLA, and a softmax over all experts that is not renormalized."""

    model_type = "deepseek_v2"
    class_name = "DeepseekV2ForCausalLM"
    fixed_arguments = LatentAttention.fixed_arguments | {"moe_router_pre_softmax": True}
    required_values: ClassVar = {
        "attention_bias": False,
        "mlp_bias": False,
        "moe_layer_freq": 1,
        "norm_topk_prob": False,  # which Transformers ignores, and DeepSeek's own code does not
        "scoring_func": "softmax",
    }
    experts_that_score_a_group = 1

    def read_groups(self, config: ParsedConfig) -> Architecture:
        if config.topk_method not in ("greedy", "group_limited_greedy"):
            refuse("topk_method", config.topk_method)
        groups = super().read_groups(config)
        return {} if config.topk_method == "greedy" else groups

    def write_config(self, arguments: Architecture, config: Config) -> None:
        super().write_config(arguments, config)
        has_groups = arguments.get("moe_router_group_topk")
        config["topk_method"] = "group_limited_greedy" if has_groups else "greedy"


FAMILY = DeepSeekV2(order=20)
