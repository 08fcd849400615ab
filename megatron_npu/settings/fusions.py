"""Give Megatron's fusion switches, such as `apply_rope_fusion`, their values in a config.

Upstream these switches are off by default. With us they default to None, which means "on if that
changes no result", so that an explicit False can be told apart and honoured.
"""

from typing import TYPE_CHECKING

import torch.nn.functional as F

from megatron_npu.ops.registry import OPERATORS
from megatron_npu.settings import options, replaced

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig

# Each of Megatron's switches, and the name of the operator that it selects.
SWITCHES = {
    operator.config_switch: operator.name
    for operator in OPERATORS.values()
    if operator.config_switch is not None
}

_ALTERED_GLU = (
    "glu_linear_offset",
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
)


def choose_fusions(config: "TransformerConfig") -> None:
    """Set each switch to True or False, from what the user asked for and what the model allows.

    The config remembers what was asked, so this can run again after other fields have changed.
    """
    choices = {}
    for switch, operator in SWITCHES.items():
        asked = getattr(config, switch)
        earlier = _earlier_choices(config).get(switch)
        if earlier is not None and asked is earlier[1]:  # nobody has set it since we last chose
            asked = earlier[0]
        choose = _SPECIAL_RULES.get(operator, _unless_refused)
        chosen = choose(config, asked, options.fuses(config, operator))
        choices[switch] = (asked, chosen)
        setattr(config, switch, chosen)
    config._fusion_choices = choices


def fuses_rope(config: "TransformerConfig") -> bool:
    """Return whether RoPE runs fused. This covers MLA, whose `apply_rope_fusion` we keep off."""
    if not config.multi_latent_attention:
        return config.apply_rope_fusion
    asked, _ = _earlier_choices(config).get("apply_rope_fusion", (None, None))
    return asked is not False and options.fuses(config, "rotary")


def has_altered_glu(config: "TransformerConfig") -> bool:
    """Whether the GLU is clamped or offset, which no kernel with a backward pass computes."""
    return any(getattr(config, name, None) for name in _ALTERED_GLU)


def _earlier_choices(config: "TransformerConfig") -> dict[str, tuple[bool | None, bool | None]]:
    """Return, for each switch, what was asked for and what we chose the last time."""
    return vars(config).get("_fusion_choices", {})


def _unless_refused(config: "TransformerConfig", asked: bool | None, is_allowed: bool) -> bool:
    return asked is not False and is_allowed


def _rope_fusion(config: "TransformerConfig", asked: bool | None, is_allowed: bool) -> bool:
    if asked is None:
        is_special = getattr(config, "mrope_section", None) or config.flash_decode
        asked = not (is_special or replaced.replacer_of(replaced.PACKED_ROPE))
    # Megatron's fused RoPE for MLA is a triton kernel.
    return asked and is_allowed and not config.multi_latent_attention


def _activation_fusion(config: "TransformerConfig", asked: bool | None, is_allowed: bool) -> bool:
    if config.geglu or config.gelu_tanh:  # these name the form of GELU that they want
        return False
    is_swiglu = config.gated_linear_unit and config.activation_func is F.silu
    if not is_swiglu or has_altered_glu(config):
        return bool(asked)  # here the switch changes the maths
    return asked is not False and is_allowed


# The operators whose switch also depends on the model.
_SPECIAL_RULES = {"rotary": _rope_fusion, "swiglu": _activation_fusion}
