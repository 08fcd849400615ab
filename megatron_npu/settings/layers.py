"""The options that change a model's layers, spelt Megatron's way where it has one."""

from typing import Any

import torch.nn.functional as F

from megatron_npu.errors import OptionError, UnsupportedError

_NOT_WITH_LORA = (
    "moe_shared_expert_overlap",
    "moe_mlp_glu_interleave_size",
    "moe_shared_expert_glu_interleave_size",
)


def check_architecture(config: Any) -> None:
    for name in ("geglu", "gelu_tanh"):
        if getattr(config, name) and config.activation_func is not F.gelu:
            raise OptionError(f"{name} contradicts the other activation that is set. Choose one.")
    config.gated_linear_unit |= config.geglu
    if config.add_rmsnorm_offset:
        if config.normalization != "RMSNorm":
            raise OptionError("add_rmsnorm_offset needs the normalization RMSNorm.")
        config.layernorm_zero_centered_gamma = True
    if config.embed_layernorm and config.mtp_num_layers:
        raise UnsupportedError("embed_layernorm is not supported with multi-token prediction.")
    if config.lora_target_modules:
        _check_lora(config)


def _check_lora(config: Any) -> None:
    found = {name: getattr(config, name, None) for name in _NOT_WITH_LORA}
    found["quantile_balancing"] = "quantile_balancing" in config.moe_router_load_balancing_type
    for name in filter(found.get, found):
        raise UnsupportedError(f"LoRA is not supported with {name}. Turn it off.")
    config.moe_router_bias_update_rate = 0.0  # the router's bias is frozen with the rest
