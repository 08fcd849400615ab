"""Qwen3-Next."""

from typing import Any, ClassVar

from megatron_npu.checkpoints.huggingface import modules
from megatron_npu.checkpoints.huggingface.families._llama_like import FIELDS, FIXED_ARGUMENTS
from megatron_npu.checkpoints.huggingface.families._qwen import MOE_FIELDS
from megatron_npu.checkpoints.huggingface.families.qwen2_moe import Qwen2Moe
from megatron_npu.checkpoints.huggingface.family import Config, ParsedConfig, refuse
from megatron_npu.checkpoints.huggingface.links import GatedQkvLink, Link, PartLink
from megatron_npu.settings.architecture import VARIANTS, Architecture, is_moe_layer

_KINDS = ("full_attention", "linear_attention")
_SIZES = [name for name in VARIANTS["gated_delta_net"] if name != "linear_attention_freq"]


class Qwen3Next(Qwen2Moe):
    """Most layers have a gated delta net, and the others attention with an output gate."""

    model_type = "qwen3_next"
    class_name = "Qwen3NextForCausalLM"
    fixed_arguments = FIXED_ARGUMENTS | {
        "experimental_attention_variant": "gated_delta_net",
        "apply_layernorm_1p": True,
        "attention_output_gate": True,
        "moe_shared_expert_gate": True,
        "qk_layernorm": True,
    }
    fields = (
        FIELDS
        | MOE_FIELDS
        | {name: name for name in _SIZES}
        | {"moe_shared_expert_intermediate_size": "shared_expert_intermediate_size"}
    )
    required_values: ClassVar = {"attention_bias": False, "use_sliding_window": False}
    known_fields: ClassVar = ("full_attention_interval",)  # for layer_types
    unused_prefix = "mtp."
    has_partial_rope = True
    windows: ClassVar = None

    def read_config(self, config: ParsedConfig) -> Architecture:
        if set(config.layer_types) - set(_KINDS):
            refuse("layer_types", config.layer_types)
        is_linear = [_KINDS.index(kind) for kind in config.layer_types]
        return super().read_config(config) | {"linear_attention_freq": is_linear}

    def write_config(self, arguments: Architecture, config: Config) -> None:
        super().write_config(arguments, config)
        is_linear = arguments.get("linear_attention_freq") or [0] * arguments["num_layers"]
        config["layer_types"] = [_KINDS[each] for each in is_linear]

    def layer_links(self, model: Architecture, layer: int) -> list[Link]:
        is_linear = model["linear_attention_freq"][layer]
        mixer = _delta_net(model) if is_linear else self.attention_links(model)
        mlp = self.moe_links if is_moe_layer(model, layer) else self.dense_mlp_links
        return mixer + mlp(model)

    def attention_links(self, model: Architecture) -> list[Link]:
        def with_gate(link: Link) -> Link:
            rows = 2 * link.rows[0], *link.rows[1:]
            fields: dict[str, Any] = vars(link) | {"rows": rows}
            return GatedQkvLink(**fields, head_size=model["kv_channels"])

        links = super().attention_links(model)
        return [with_gate(x) if x.ours.endswith("linear_qkv.weight") else x for x in links]


def _delta_net(model: Architecture) -> list[Link]:
    hidden, groups = model["hidden_size"], model["linear_num_key_heads"]
    heads, width = model["linear_num_value_heads"], model["linear_value_head_dim"]
    keys, values = groups * model["linear_key_head_dim"], heads * width
    qkv = {"query": keys, "key": keys, "value": values}

    def parts(
        ours: str, theirs: str, rows: dict[str, int], columns: tuple[int, ...], groups: int = 1
    ) -> list[Link]:
        return [
            PartLink(
                f"self_attention.{ours}.weight.{name}",
                (f"linear_attn.{theirs}.weight",),
                (size,),
                columns,
                their_groups=groups,
                all_rows=tuple(rows.values()),
                part=part,
            )
            for part, (name, size) in enumerate(rows.items())
        ]

    return [
        *modules.norm(model, "self_attention.in_proj.layer_norm_", "input_layernorm"),
        *parts("in_proj", "in_proj_qkvz", qkv | {"z": values}, (hidden,), groups),
        *parts("in_proj", "in_proj_ba", {"beta": heads, "alpha": heads}, (hidden,), groups),
        *parts("conv1d", "conv1d", qkv, (1, model["linear_conv_kernel_dim"])),
        Link("self_attention.A_log", ("linear_attn.A_log",), (heads,)),
        Link("self_attention.dt_bias", ("linear_attn.dt_bias",), (heads,)),
        Link("self_attention.out_norm.weight", ("linear_attn.norm.weight",), (width,), shift=-1),
        Link(
            "self_attention.out_proj.weight", ("linear_attn.out_proj.weight",), (hidden,), (values,)
        ),
    ]


FAMILY = Qwen3Next(order=26)
