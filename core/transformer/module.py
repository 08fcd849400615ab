"""Settle a config when a module is built from it: hosts change its fields after making it."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.transformer_config import TransformerConfig

from megatron_npu import options
from megatron_npu.backends.determinism import request_deterministic_algorithms
from megatron_npu.core.extensions.unsupported import refuse_unsupported
from megatron_npu.core.tensor_parallel.mc2 import check_mc2
from megatron_npu.core.transformer.architecture import check_architecture
from megatron_npu.core.transformer.attention_settings import check_attention
from megatron_npu.core.transformer.moe.settings import check_moe
from megatron_npu.core.transformer.transformer_block import check_num_layer_list
from megatron_npu.errors import OptionError
from megatron_npu.patching import Patcher, overriding

_ALTERED_SWIGLU = (
    "glu_linear_offset",
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
)


def check_config(config: Any) -> None:
    """Refuse what is wrong, and put what may be spelt in several ways into one."""
    values = {name: options.value(config, name) for name in options.CONFIG_OPTIONS}
    vars(config).update(options.checked(values))
    refuse_unsupported(config)
    check_num_layer_list(config)
    check_moe(config)
    check_attention(config)
    check_architecture(config)
    if isinstance(backend := config.attention_backend, str):
        if backend not in AttnBackend.__members__:
            names = ", ".join(AttnBackend.__members__)
            raise OptionError(f"attention_backend must be one of {names}, not {backend!r}.")
        config.attention_backend = AttnBackend[backend]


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


def _choose_fusions(config: Any) -> None:
    earlier, choices = vars(config).get("_fusion_choices", {}), {}
    for switch, choose in SWITCHES.items():
        current = getattr(config, switch)
        asked, chosen = earlier.get(switch, (current, current))
        if current is not chosen:  # set since we last chose
            asked = current
        choices[switch] = asked, choose(config, asked)
        setattr(config, switch, choices[switch][1])
    config._fusion_choices = choices


def settle(config: Any) -> None:
    check_config(config)
    _choose_fusions(config)
    check_mc2(config)
    if config.use_deter_comp:
        request_deterministic_algorithms()


def module_init(original: Callable[..., None], self: Any, config: Any) -> None:
    if isinstance(config, TransformerConfig):
        settle(config)
    original(self, config)


def float16_init(original: Callable[..., None], self: Any, config: Any, module: Any) -> None:
    if not (options.value(config, "ae_float32") and module._modules.get("ae")):
        original(self, config, module)
        return
    with overriding(module._modules, {"ae": None}):
        original(self, config, module)
    module.ae.float()
    self.float16_convertor = lambda inputs: inputs


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.transformer.module.Float16Module.__init__",
        float16_init,
        why="ae_float32 keeps an autoencoder and its inputs in fp32",
    )
    patcher.wrap(
        "megatron.core.transformer.module.MegatronModule.__init__",
        module_init,
        why="Check the config and choose its fusions when a module is built",
    )
