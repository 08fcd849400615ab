"""What most families share with Llama: RoPE, RMSNorm, grouped queries, a GLU, and its names."""

from typing import ClassVar

from megatron_npu.checkpoints.huggingface import modules, rope
from megatron_npu.checkpoints.huggingface.family import Config, Family, ParsedConfig, refuse
from megatron_npu.checkpoints.huggingface.links import Link
from megatron_npu.settings.architecture import Architecture, is_moe_layer

FIXED_ARGUMENTS: Architecture = {
    "position_embedding_type": "rope",
    "normalization": "RMSNorm",
    "group_query_attention": True,
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
}
FIELDS = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "kv_channels": "head_dim",
    "max_position_embeddings": "max_position_embeddings",
    "norm_epsilon": "rms_norm_eps",
    "attention_dropout": "attention_dropout",
}
# For the families in which one field switches the biases of all of attention's projections.
ATTENTION_BIAS = {"add_qkv_bias": "attention_bias", "add_dense_bias": "attention_bias"}
_FULL, _SLIDING = "full_attention", "sliding_attention"


class LlamaLike(Family):
    """A family that differs from Llama in some parts, and overrides the methods for those."""

    fixed_arguments = FIXED_ARGUMENTS
    activation_field = "hidden_act"
    activations: ClassVar = {"silu": {"swiglu": True}}
    layer_prefix = "model.layers.{}."
    # Whether RoPE may turn only a part of each head.
    has_partial_rope = False
    # Whether `sliding_window` is for "all" layers, or "by layer" as `layer_types` says, if at all.
    windows: ClassVar[str | None] = None
    mlp_norm_name = "post_attention_layernorm"
    fc1_names: ClassVar[tuple[str, ...]] = ("mlp.gate_proj", "mlp.up_proj")

    def read_config(self, config: ParsedConfig) -> Architecture:
        return super().read_config(config) | self.read_rope(config) | self._read_windows(config)

    def write_config(self, arguments: Architecture, config: Config) -> None:
        super().write_config(arguments, config)
        if arguments["position_embedding_type"] in ("rope", "yarn"):
            rope.write(arguments, config)
            if self.has_partial_rope:
                config["partial_rotary_factor"] = arguments["rotary_percent"]
        if self.windows:
            self._write_windows(arguments, config)

    def read_rope(self, config: ParsedConfig) -> Architecture:
        settings = rope.settings_of(config)
        arguments = rope.read(settings, config.max_position_embeddings)
        if (share := settings["partial_rotary_factor"]) == 1:
            return arguments
        # Megatron's YaRN turns whole heads, and pairs no neighbouring channels.
        if not self.has_partial_rope or rope.kind_of(settings) == "yarn":
            refuse("partial_rotary_factor", share)
        return arguments | {"rotary_percent": share}

    def _read_windows(self, config: ParsedConfig) -> Architecture:
        """Transformers counts the query's own position in a window, and Megatron does not."""
        if not self.windows:
            return {}
        size, kinds = config.sliding_window, [_SLIDING]
        if self.windows == "by layer":
            kinds = getattr(config, "layer_types", None) or ([] if size else [_FULL])
            if not kinds or set(kinds) - {_FULL, _SLIDING}:
                refuse("layer_types", kinds)
        has_window = [int(kind == _SLIDING) for kind in kinds]
        if not (size and any(has_window)):
            return {}
        by_layer = {} if all(has_window) else {"window_attn_skip_freq": has_window}
        return {"sliding_window": size - 1} | by_layer

    def _write_windows(self, arguments: Architecture, config: Config) -> None:
        window = arguments["sliding_window"]
        config["sliding_window"] = None if window is None else window + 1
        if self.windows == "by layer":
            everywhere = [window is not None] * arguments["num_layers"]
            has_window = arguments["window_attn_skip_freq"] or everywhere
            config["layer_types"] = [_SLIDING if each else _FULL for each in has_window]

    def outer_links(self, model: Architecture) -> list[Link]:
        return [
            *modules.word_embeddings(model, "model.embed_tokens"),
            *modules.final_norm(model, "model.norm"),
        ]

    def layer_links(self, model: Architecture, layer: int) -> list[Link]:
        if is_moe_layer(model, layer):
            return self.attention_links(model) + self.moe_links(model)
        return self.attention_links(model) + self.dense_mlp_links(model)

    def attention_links(self, model: Architecture) -> list[Link]:
        """The weights of a layer's attention, and of the norm before it."""
        links = modules.attention(
            model,
            input_norm="input_layernorm",
            qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            projection="self_attn.o_proj",
        )
        if model["qk_layernorm"]:
            links += modules.qk_norms(model, query="self_attn.q_norm", key="self_attn.k_norm")
        return links

    def dense_mlp_links(self, model: Architecture) -> list[Link]:
        """The weights of a dense layer's MLP, and of the norm before it."""
        return modules.dense_mlp(
            model,
            input_norm=self.mlp_norm_name,
            fc1=self.fc1_names,
            fc2="mlp.down_proj",
        )

    def moe_links(self, model: Architecture) -> list[Link]:
        """The weights of an MoE layer's router and experts. A family that has any names them."""
        raise NotImplementedError(f"The family {self.model_type} does not name its experts.")
