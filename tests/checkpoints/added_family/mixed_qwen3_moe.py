"""A family for tests only: Qwen3-MoE with dense layers among the MoE ones, under its own name."""

from typing import ClassVar

from transformers import Qwen3MoeConfig

from megatron_npu.checkpoints.huggingface.families.qwen3_moe import Qwen3Moe
from megatron_npu.checkpoints.layer_keys import is_moe_layer


class MixedQwen3Moe(Qwen3Moe):
    model_type = "mixed_qwen3_moe"
    required_values: ClassVar = {"use_sliding_window": False, "decoder_sparse_step": 1}

    def parse(self, config):
        return Qwen3MoeConfig.from_dict(config | {"model_type": "qwen3_moe"})

    def read_config(self, config):
        arguments = super().read_config(config)
        layers = range(config.num_hidden_layers)
        arguments["moe_layer_freq"] = [int(n not in config.mlp_only_layers) for n in layers]
        return arguments

    def write_config(self, arguments, config):
        super().write_config(arguments, config)
        layers = range(arguments["num_layers"])
        config["mlp_only_layers"] = [n for n in layers if not is_moe_layer(arguments, n)]


FAMILY = MixedQwen3Moe()
