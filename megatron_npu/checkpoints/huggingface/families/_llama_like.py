"""What most families share with Llama: RoPE, RMSNorm, grouped queries, a GLU, and its names."""

from typing import ClassVar

from megatron_npu.checkpoints.huggingface import modules
from megatron_npu.checkpoints.huggingface.family import Config, Family, ParsedConfig, refuse
from megatron_npu.checkpoints.huggingface.links import Link
from megatron_npu.checkpoints.layer_keys import is_moe_layer
from megatron_npu.settings.architecture import Architecture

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

# Megatron's scaling of RoPE has Llama 3.1's constants built in.
_LLAMA3_CONSTANTS = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


class LlamaLike(Family):
    """A family that differs from Llama in some parts, and overrides the methods for those."""

    fixed_arguments = FIXED_ARGUMENTS
    activation_field = "hidden_act"
    activations: ClassVar = {"silu": {"swiglu": True}}
    layer_prefix = "model.layers.{}."

    def read_config(self, config: ParsedConfig) -> Architecture:
        return super().read_config(config) | self.read_rope(config)

    def write_config(self, arguments: Architecture, config: Config) -> None:
        super().write_config(arguments, config)
        if arguments["position_embedding_type"] == "rope":
            self.write_rope(arguments, config)

    def read_rope(self, config: ParsedConfig) -> Architecture:
        """Return the arguments for RoPE that is plain, scaled linearly, or scaled as Llama 3.1's.

        Transformers 5 has all of RoPE's settings in `rope_parameters`. Transformers 4 has only the
        scaling in `rope_scaling`, and the rest in fields of their own.
        """
        settings = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
        rope = dict(settings or {})
        share = rope.get("partial_rotary_factor", getattr(config, "partial_rotary_factor", 1))
        if share != 1:
            refuse("partial_rotary_factor", share)
        arguments = {"rotary_base": rope.get("rope_theta") or config.rope_theta}
        kind = rope.get("rope_type", rope.get("type", "default"))
        has_llama3_constants = all(rope.get(k) == value for k, value in _LLAMA3_CONSTANTS.items())
        if kind == "llama3" and has_llama3_constants:
            arguments["use_rope_scaling"] = True
            arguments["rope_scaling_factor"] = rope["factor"]
        elif kind == "linear":
            arguments["rotary_seq_len_interpolation_factor"] = rope["factor"]
        elif kind != "default":
            refuse("rope_scaling", rope)
        return arguments

    def write_rope(self, arguments: Architecture, config: Config) -> None:
        """Set RoPE's fields as Transformers 4 has them, since Transformers 5 reads those too."""
        scaling = None
        if arguments["use_rope_scaling"]:
            factor = arguments["rope_scaling_factor"]
            scaling = {"rope_type": "llama3", "factor": factor, **_LLAMA3_CONSTANTS}
        elif factor := arguments["rotary_seq_len_interpolation_factor"]:
            scaling = {"rope_type": "linear", "factor": float(factor)}
        config.pop("rope_parameters", None)
        config["rope_theta"] = arguments["rotary_base"]
        config["rope_scaling"] = scaling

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
            input_norm="post_attention_layernorm",
            fc1=("mlp.gate_proj", "mlp.up_proj"),
            fc2="mlp.down_proj",
        )

    def moe_links(self, model: Architecture) -> list[Link]:
        """The weights of an MoE layer's router and experts. A family that has any names them."""
        raise NotImplementedError(f"The family {self.model_type} does not name its experts.")
