"""Check a TransformerConfig, and then resolve the fields that follow from the others.

This runs when the config is made, and again whenever a module is built from it, because hosts
change its fields in between.
"""

import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend

from megatron_npu.errors import OptionError, Problems, raise_all
from megatron_npu.settings import attention, moe, options, replaced, unsupported, variants
from megatron_npu.settings.check import check_model


def check_config(config: TransformerConfig) -> None:
    """Refuse what is wrong in one message, and put what has several spellings into one."""
    for name, option in options.CONFIG_OPTIONS.items():
        setattr(config, name, option.check(options.value(config, name)))
    raise_all(check(config))
    resolve(config)


def check(config: TransformerConfig) -> Problems:
    yield from check_model(config)
    yield from attention.check(config)
    yield from replaced.check(config)
    for name in ("geglu", "gelu_tanh"):
        if getattr(config, name) and config.activation_func is not F.gelu:
            yield OptionError(f"{name} contradicts the other activation that is set. Choose one.")
    if config.add_rmsnorm_offset and config.normalization != "RMSNorm":
        yield OptionError("add_rmsnorm_offset needs the normalization RMSNorm.")
    for name in ("recompute_norm", "recompute_activation_function"):
        if getattr(config, f"{name}_num_layers") is not None and not getattr(config, name):
            yield OptionError(f"{name}_num_layers needs {name}. Set that too, or leave it out.")
    backend = config.attention_backend
    if isinstance(backend, str) and backend not in AttnBackend.__members__:
        names = ", ".join(AttnBackend.__members__)
        yield OptionError(f"attention_backend must be one of {names}, not {backend!r}.")


def resolve(config: TransformerConfig) -> None:
    unsupported.turn_off_idle(config)
    replaced.resolve(config)
    variants.resolve(config)
    attention.resolve(config)
    if moe.asks_for_softmax_topk(config):
        moe.set_balancing(config, "none")
        config.moe_router_pre_softmax = True
    if config.geglu:
        config.gated_linear_unit = True
    if config.add_rmsnorm_offset:
        config.layernorm_zero_centered_gamma = True
    if config.lora_target_modules:
        config.moe_router_bias_update_rate = 0.0  # the router's bias is frozen with the rest
    if isinstance(config.attention_backend, str):
        config.attention_backend = AttnBackend[config.attention_backend]
