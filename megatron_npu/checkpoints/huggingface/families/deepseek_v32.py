"""DeepSeek-V3.2."""

from typing import ClassVar

from megatron_npu.checkpoints.huggingface.families.deepseek_v3 import DeepSeekV3
from megatron_npu.checkpoints.huggingface.family import Config, ParsedConfig, refuse
from megatron_npu.checkpoints.huggingface.links import Link
from megatron_npu.settings.architecture import Architecture

_BY_LAYER = ("layer_types", "mlp_layer_types")


class DeepSeekV32(DeepSeekV3):
    """DeepSeek-V3 with sparse attention."""

    model_type = "deepseek_v32"
    class_name = "DeepseekV32ForCausalLM"
    fixed_arguments = DeepSeekV3.fixed_arguments | {
        "experimental_attention_variant": "dsa",
        "dsa_indexer_k_norm_epsilon": 1e-6,
    }
    fields: ClassVar = DeepSeekV3.fields | {
        "dsa_indexer_n_heads": "index_n_heads",
        "dsa_indexer_head_dim": "index_head_dim",
        "dsa_indexer_topk": "index_topk",
    }
    required_values: ClassVar = DeepSeekV3.required_values | {"mlp_bias": False}

    def read_config(self, config: ParsedConfig) -> Architecture:
        if not config.q_lora_rank:
            refuse("q_lora_rank", config.q_lora_rank)
        if len(set(config.layer_types)) > 1 or "full_attention" in config.layer_types:
            refuse("layer_types", config.layer_types)
        layers = range(config.num_hidden_layers)
        kinds = ["dense" if layer < config.first_k_dense_replace else "sparse" for layer in layers]
        if config.mlp_layer_types != kinds:
            refuse("mlp_layer_types", config.mlp_layer_types)
        return super().read_config(config)

    def write_config(self, arguments: Architecture, config: Config) -> None:
        super().write_config(arguments, config)
        for field in _BY_LAYER:  # Transformers derives them
            config.pop(field, None)

    def attention_links(self, model: Architecture) -> list[Link]:
        heads, width = model["dsa_indexer_n_heads"], model["dsa_indexer_head_dim"]

        def link(ours: str, theirs: str, rows: int, *columns: int) -> Link:
            key = f"self_attention.core_attention.indexer.{ours}"
            return Link(key, (f"self_attn.indexer.{theirs}",), (rows,), columns)

        return [
            *super().attention_links(model),
            link("linear_wq_b.weight", "wq_b.weight", heads * width, model["q_lora_rank"]),
            link("linear_wk.weight", "wk.weight", width, model["hidden_size"]),
            link("k_norm.weight", "k_norm.weight", width),
            link("k_norm.bias", "k_norm.bias", width),
            link("linear_weights_proj.weight", "weights_proj.weight", heads, model["hidden_size"]),
        ]


FAMILY = DeepSeekV32(order=25)
