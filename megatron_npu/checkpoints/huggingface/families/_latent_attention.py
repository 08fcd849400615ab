"""Multi-head latent attention (MLA), as DeepSeek's models have it."""

from typing import ClassVar

from megatron_npu.checkpoints.huggingface import modules, rope
from megatron_npu.checkpoints.huggingface.families import _llama_like
from megatron_npu.checkpoints.huggingface.families._deepseek_like import MOE_FIELDS
from megatron_npu.checkpoints.huggingface.family import Config, ParsedConfig, refuse
from megatron_npu.checkpoints.huggingface.links import Link
from megatron_npu.settings.architecture import Architecture

# Whatever `rms_norm_eps` says.
_LATENT_EPSILON = 1e-6
_NOT_IN_MLA = ("num_query_groups", "kv_channels")


class LatentAttention(_llama_like.LlamaLike):
    """Keys and values come from one low-rank vector. Queries may come from another."""

    fixed_arguments = _llama_like.FIXED_ARGUMENTS | {
        "group_query_attention": False,
        "multi_latent_attention": True,
        "qk_layernorm": True,
    }
    fields: ClassVar = {
        **{name: field for name, field in _llama_like.FIELDS.items() if name not in _NOT_IN_MLA},
        **MOE_FIELDS,
        "q_lora_rank": "q_lora_rank",
        "kv_lora_rank": "kv_lora_rank",
        "qk_head_dim": "qk_nope_head_dim",
        "qk_pos_emb_head_dim": "qk_rope_head_dim",
        "v_head_dim": "v_head_dim",
    }
    # Transformers derives the first two. The last is for DeepSeek's own inference code.
    known_fields = ("head_dim", "qk_head_dim", "ep_size")

    def read_config(self, config: ParsedConfig) -> Architecture:
        if config.num_key_value_heads != config.num_attention_heads:
            refuse("num_key_value_heads", config.num_key_value_heads)
        arguments = super().read_config(config)
        if arguments["norm_epsilon"] != _LATENT_EPSILON:
            arguments["mla_norm_epsilon"] = _LATENT_EPSILON
        return arguments | {"mla_plain_query": not config.q_lora_rank}

    def write_config(self, arguments: Architecture, config: Config) -> None:
        super().write_config(arguments, config)
        config["num_key_value_heads"] = arguments["num_attention_heads"]
        config["q_lora_rank"] = arguments.get("q_lora_rank")

    def read_rope(self, config: ParsedConfig) -> Architecture:
        settings = rope.settings_of(config)
        if settings["partial_rotary_factor"] != 1:
            refuse("partial_rotary_factor", settings["partial_rotary_factor"])
        return rope.read_for_mla(settings, config.max_position_embeddings)

    def attention_links(self, model: Architecture) -> list[Link]:
        hidden, heads = model["hidden_size"], model["num_attention_heads"]
        query_rank, key_rank = model["q_lora_rank"], model["kv_lora_rank"]
        plain, rotary, value = (model[f"{x}_head_dim"] for x in ("qk", "qk_pos_emb", "v"))

        def linear(ours: str, theirs: str, outputs: int, inputs: int) -> list[Link]:
            names = f"self_attention.linear_{ours}", (f"self_attn.{theirs}",)
            return modules.linear(*names, outputs=(outputs,), inputs=inputs, has_bias=False)

        def norm(of: str, width: int) -> list[Link]:
            ours = f"self_attention.linear_{of}_up_proj.layer_norm_"
            if model["experimental_attention_variant"]:  # whose indexer reads the norm's output
                ours = f"self_attention.{of}_layernorm."
            return modules.norm(model, ours, f"self_attn.{of}_a_layernorm", width)

        if query_rank:
            queries = [
                *linear("q_down_proj", "q_a_proj", query_rank, hidden),
                *norm("q", query_rank),
                *linear("q_up_proj", "q_b_proj", heads * (plain + rotary), query_rank),
            ]
        else:
            queries = linear("q_proj", "q_proj", heads * (plain + rotary), hidden)
        return [
            *modules.norm(model, "input_layernorm.", "input_layernorm"),
            *queries,
            *linear("kv_down_proj", "kv_a_proj_with_mqa", key_rank + rotary, hidden),
            *norm("kv", key_rank),
            *linear("kv_up_proj", "kv_b_proj", heads * (plain + value), key_rank),
            *linear("proj", "o_proj", hidden, heads * value),
        ]
