"""Gemma 2."""

from typing import ClassVar

from megatron_npu.checkpoints.huggingface import modules
from megatron_npu.checkpoints.huggingface.families.gemma import Gemma
from megatron_npu.checkpoints.huggingface.family import Config, ParsedConfig
from megatron_npu.checkpoints.huggingface.links import Link
from megatron_npu.settings.architecture import Architecture


class Gemma2(Gemma):
    """Gemma with norms after each sublayer too, windows, and soft caps on scores and logits."""

    model_type = "gemma2"
    class_name = "Gemma2ForCausalLM"
    fixed_arguments = Gemma.fixed_arguments | {"post_norm": True, "skip_bias_add": False}
    fields = Gemma.fields | {
        "attn_logit_softcapping": "attn_logit_softcapping",
        "output_logit_softcapping": "final_logit_softcapping",
    }
    activation_field = "hidden_activation"
    known_fields: ClassVar[tuple[str, ...]] = ("hidden_act", "sliding_window_size")  # older names
    windows = "by layer"
    mlp_norm_name = "pre_feedforward_layernorm"

    def read_config(self, config: ParsedConfig) -> Architecture:
        arguments = super().read_config(config)
        if config.query_pre_attn_scalar != config.head_dim:
            arguments["softmax_scale"] = config.query_pre_attn_scalar**-0.5
        return arguments

    def write_config(self, arguments: Architecture, config: Config) -> None:
        super().write_config(arguments, config)
        scale = arguments["softmax_scale"]
        config["query_pre_attn_scalar"] = round(scale**-2) if scale else arguments["kv_channels"]

    def layer_links(self, model: Architecture, layer: int) -> list[Link]:
        after = modules.post_norms(
            model, attention="post_attention_layernorm", mlp="post_feedforward_layernorm"
        )
        return super().layer_links(model, layer) + after


FAMILY = Gemma2(order=13)
