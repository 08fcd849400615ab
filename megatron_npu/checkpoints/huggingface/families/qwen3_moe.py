"""The MoE models of Qwen3."""

from typing import ClassVar

from megatron_npu.checkpoints.huggingface import modules
from megatron_npu.checkpoints.huggingface.families.qwen3 import Qwen3
from megatron_npu.checkpoints.huggingface.family import ParsedConfig, refuse
from megatron_npu.checkpoints.huggingface.links import Link
from megatron_npu.settings.architecture import Architecture


class Qwen3Moe(Qwen3):
    """Qwen3 with experts in every layer."""

    model_type = "qwen3_moe"
    class_name = "Qwen3MoeForCausalLM"
    fields = Qwen3.fields | {
        "moe_router_topk": "num_experts_per_tok",
        "num_experts": "num_experts",
        "moe_ffn_hidden_size": "moe_intermediate_size",
    }
    # To renormalize the top k probabilities is to take the softmax after the top k.
    negated_fields: ClassVar = {"moe_router_pre_softmax": "norm_topk_prob"}
    required_values: ClassVar = {
        "use_sliding_window": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }

    def check_config(self, config: ParsedConfig) -> None:
        super().check_config(config)
        if config.num_experts == 0:  # a third way to ask for dense layers
            refuse("num_experts", 0)

    def moe_links(self, model: Architecture) -> list[Link]:
        return modules.moe_mlp(
            model,
            input_norm="post_attention_layernorm",
            router="mlp.gate",
            fc1=("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
            fc2="mlp.experts.{}.down_proj",
        )


FAMILY = Qwen3Moe(order=4)
