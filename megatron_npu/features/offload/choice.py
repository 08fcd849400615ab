"""Choose the Adam that keeps its state as the settings ask."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import torch

from megatron_npu.errors import UnsupportedError
from megatron_npu.features.offload.precision_aware import PrecisionAwareAdam
from megatron_npu.features.offload.swapped import SwappedAdam
from megatron_npu.log import notice
from megatron_npu.settings import options
from megatron_npu.settings.options.option import flag_of
from megatron_npu.stubs.adam import FusedAdam

if TYPE_CHECKING:
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.transformer import TransformerConfig

# The bytes that each option saves for a parameter, over the data-parallel ranks.
_SAVINGS = {"swap_optimizer": 12, "reuse_fp32_param": 2}


def choose_adam(
    config: OptimizerConfig, model_config: TransformerConfig, ddp_config: Any
) -> tuple[type[FusedAdam], OptimizerConfig]:
    """Return the class, and the config with which Megatron must build the optimizer around it."""
    obstacle = _obstacle(config, ddp_config)
    if config.use_precision_aware_optimizer and obstacle:
        raise UnsupportedError(f"--use-precision-aware-optimizer needs {obstacle}.")
    asked = [name for name in _SAVINGS if options.value(model_config, name)]
    if not obstacle and config.optimizer_cpu_offload:
        obstacle = "a run without --optimizer-cpu-offload"
    if not obstacle and asked == ["reuse_fp32_param"] and not config.bf16:
        obstacle = "--bf16"
    if asked and obstacle:  # an earlier release accepted these flags anywhere
        notice(
            f"{flag_of(asked[0])} needs {obstacle}. So it does not save its {_SAVINGS[asked[0]]} "
            "bytes a parameter here."
        )
    elif asked:
        adam = SwappedAdam if "swap_optimizer" in asked else PrecisionAwareAdam
        return adam, _precision_aware(config, store_param_remainders=True)
    if config.use_precision_aware_optimizer and not config.optimizer_cpu_offload:
        return PrecisionAwareAdam, _precision_aware(config)
    return FusedAdam, config


def _obstacle(config: OptimizerConfig, ddp_config: Any) -> str | None:
    """Return what the run lacks for an Adam that holds the main weights."""
    if config.optimizer != "adam":
        return "--optimizer adam"
    if not config.use_distributed_optimizer:
        return "--use-distributed-optimizer"
    if any(options.get(ddp_config, name) for name in ("use_custom_fsdp", "use_megatron_fsdp")):
        return "a run without Megatron-FSDP"
    if config.params_dtype == torch.float16 and not ddp_config.grad_reduce_in_fp32:
        return "--accumulate-allreduce-grads-in-fp32 beside --fp16"
    if options.get(options.parsed_arguments(), "enable_high_availability"):
        return "a run without --enable-high-availability"
    return None


def _precision_aware(config: OptimizerConfig, **changes: Any) -> OptimizerConfig:
    config = copy.copy(config)
    vars(config).update(changes, use_precision_aware_optimizer=True)
    vars(config)["use_precision_aware_optimizer_no_fp8_or_ds_fp8"] = True  # derived, from 0.13
    vars(config)["fp8_recipe"] = "delayed"  # which, without fp8, only says that Adam holds them
    return config
