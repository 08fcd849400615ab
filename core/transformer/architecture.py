"""The options that change a model's layers, spelt Megatron's way where it has one."""

from typing import Any

import torch.nn.functional as F

from megatron_npu.errors import OptionError, UnsupportedError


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
    if config.lora_target_modules and config.moe_shared_expert_overlap:
        raise UnsupportedError("LoRA is not supported with moe_shared_expert_overlap. Turn it off.")
