"""What Qwen's families share: a switch for their windows, and the MoE layers of two of them."""

from typing import ClassVar

from megatron_npu.checkpoints.huggingface import modules
from megatron_npu.checkpoints.huggingface.families._llama_like import LlamaLike
from megatron_npu.checkpoints.huggingface.family import Config, ParsedConfig, refuse
from megatron_npu.checkpoints.huggingface.links import Link
from megatron_npu.settings.architecture import Architecture, is_moe_layer

MOE_FIELDS = {
    "moe_router_topk": "num_experts_per_tok",
    "num_experts": "num_experts",
    "moe_ffn_hidden_size": "moe_intermediate_size",
}


class Qwen(LlamaLike):
    """Transformers derives the window and the layers that have it from two more fields."""

    windows: ClassVar[str | None] = "by layer"
    known_fields: ClassVar[tuple[str, ...]] = ("use_sliding_window", "max_window_layers")

    def write_config(self, arguments: Architecture, config: Config) -> None:
        super().write_config(arguments, config)
        config["use_sliding_window"] = config.get("sliding_window") is not None


class QwenMoe(Qwen):
    """Experts in every layer, or in every so many, except for those that the config lists."""

    # To renormalize the top k probabilities is to take the softmax after the top k.
    negated_fields: ClassVar = {"moe_router_pre_softmax": "norm_topk_prob"}

    def read_config(self, config: ParsedConfig) -> Architecture:
        arguments = super().read_config(config)
        step, dense = config.decoder_sparse_step, config.mlp_only_layers or ()
        if step < 1:
            refuse("decoder_sparse_step", step)
        layers = range(arguments["num_layers"])
        has_experts = [int((layer + 1) % step == 0 and layer not in dense) for layer in layers]
        if not (config.num_experts and any(has_experts)):
            refuse("num_experts", config.num_experts if any(has_experts) else "no layer's")
        return arguments if all(has_experts) else arguments | {"moe_layer_freq": has_experts}

    def write_config(self, arguments: Architecture, config: Config) -> None:
        super().write_config(arguments, config)
        layers = range(arguments["num_layers"])
        config["decoder_sparse_step"] = 1
        config["mlp_only_layers"] = [n for n in layers if not is_moe_layer(arguments, n)]

    def moe_links(self, model: Architecture) -> list[Link]:
        return modules.moe_mlp(
            model,
            input_norm="post_attention_layernorm",
            router="mlp.gate",
            fc1=("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
            fc2="mlp.experts.{}.down_proj",
        )
