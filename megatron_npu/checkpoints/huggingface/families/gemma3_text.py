"""The text model of Gemma 3."""

from typing import ClassVar

from megatron_npu.checkpoints.huggingface import rope
from megatron_npu.checkpoints.huggingface.families.gemma2 import Gemma2
from megatron_npu.checkpoints.huggingface.family import Config, ParsedConfig, refuse
from megatron_npu.settings.architecture import Architecture


class Gemma3Text(Gemma2):
    """Gemma 2 with norms of queries and keys, and with another RoPE in the layers with a window."""

    model_type = "gemma3_text"
    class_name = "Gemma3ForCausalLM"
    multimodal_type = "gemma3"
    text_prefixes: ClassVar = {"language_model.": "", "model.language_model.": "model."}
    fixed_arguments = Gemma2.fixed_arguments | {"qk_layernorm": True}
    fields: ClassVar = {k: v for k, v in Gemma2.fields.items() if k != "attn_logit_softcapping"}
    # Transformers would not apply this cap.
    required_values: ClassVar = Gemma2.required_values | {"attn_logit_softcapping": None}
    known_fields: ClassVar = (*Gemma2.known_fields, "sliding_window_pattern")  # for layer_types

    def read_rope(self, config: ParsedConfig) -> Architecture:
        full = rope.settings_of(config)
        local: rope.Rope = {"rope_theta": getattr(config, "rope_local_base_freq", None)}
        if "full_attention" in full:  # as Transformers 5 has it
            full, local = full["full_attention"], full["sliding_attention"]
        is_whole = all(each.get("partial_rotary_factor", 1) == 1 for each in (full, local))
        if rope.kind_of(full) == "yarn" or rope.kind_of(local) != "default" or not is_whole:
            refuse("rope_scaling", {"full_attention": full, "sliding_attention": local})
        arguments = rope.read(full, config.max_position_embeddings)
        return arguments | {"sliding_window_rotary_base": float(local["rope_theta"])}

    def write_config(self, arguments: Architecture, config: Config) -> None:
        super().write_config(arguments, config)
        config["rope_local_base_freq"] = arguments["sliding_window_rotary_base"] or 10000.0


FAMILY = Gemma3Text(order=14)
