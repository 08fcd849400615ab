"""Mixtral."""

from typing import ClassVar

from megatron_npu.checkpoints.huggingface import modules
from megatron_npu.checkpoints.huggingface.families._llama_like import FIELDS, LlamaLike
from megatron_npu.checkpoints.huggingface.links import Link
from megatron_npu.settings.architecture import Architecture


class Mixtral(LlamaLike):
    """Llama with experts in every layer, and optionally a sliding window."""

    model_type = "mixtral"
    class_name = "MixtralForCausalLM"
    fields = FIELDS | {
        "moe_router_topk": "num_experts_per_tok",
        "num_experts": "num_local_experts",
        "moe_ffn_hidden_size": "intermediate_size",
    }
    required_values: ClassVar = {"router_jitter_noise": 0}
    windows = "all"

    def moe_links(self, model: Architecture) -> list[Link]:
        return modules.moe_mlp(
            model,
            input_norm="post_attention_layernorm",
            router="block_sparse_moe.gate",
            fc1=("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
            fc2="block_sparse_moe.experts.{}.w2",
        )


FAMILY = Mixtral(order=5)
