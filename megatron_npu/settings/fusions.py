"""Which of Megatron's fusion switches a config gets."""

from typing import Any

import torch.nn.functional as F

from megatron_npu.settings import options

_ALTERED_SWIGLU = (
    "glu_linear_offset",
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
)


def _rope_fusion(config: Any, asked: bool | None) -> bool:
    if asked is None:
        asked = not (getattr(config, "mrope_section", None) or config.flash_decode)
    # MLA's fused RoPE is a triton kernel.
    return asked and options.fuses(config, "rotary") and not config.multi_latent_attention


def fuses_rope(config: Any) -> bool:
    """For MLA too, whose `apply_rope_fusion` we keep off."""
    if not config.multi_latent_attention:
        return config.apply_rope_fusion
    asked, _ = vars(config).get("_fusion_choices", {}).get("apply_rope_fusion", (None, None))
    return asked is not False and options.fuses(config, "rotary")


def _activation_fusion(config: Any, asked: bool | None) -> bool:
    if config.geglu or config.gelu_tanh:  # which say what form they mean
        return False
    is_swiglu = config.gated_linear_unit and config.activation_func is F.silu
    if not is_swiglu or any(getattr(config, name, None) for name in _ALTERED_SWIGLU):
        return bool(asked)  # here the switch changes the maths
    return asked is not False and options.fuses(config, "swiglu")


def _softmax_fusion(config: Any, asked: bool | None) -> bool:
    return asked is not False and options.fuses(config, "softmax")


# Megatron's fusion switches, which are off in a plain config. With us they default to None, "on
# if that changes no result", so that an explicit False can be told apart and honoured.
SWITCHES = {
    "apply_rope_fusion": _rope_fusion,
    "bias_activation_fusion": _activation_fusion,
    "masked_softmax_fusion": _softmax_fusion,
}


def choose_fusions(config: Any) -> None:
    earlier, choices = vars(config).get("_fusion_choices", {}), {}
    for switch, choose in SWITCHES.items():
        current = getattr(config, switch)
        asked, chosen = earlier.get(switch, (current, current))
        if current is not chosen:  # set since we last chose
            asked = current
        choices[switch] = asked, choose(config, asked)
        setattr(config, switch, choices[switch][1])
    config._fusion_choices = choices
