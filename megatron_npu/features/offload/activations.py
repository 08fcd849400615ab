"""Extend Megatron's offloading of activations to a batch that grows, and to more layers."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_npu.settings.options import get

_MODULE = "megatron.core.pipeline_parallel.fine_grained_activation_offload"


def expect(config: object, micro_batches: int) -> None:
    """Have Megatron learn the schedule again if a step has another number of micro-batches.

    It plans for those of the first step, and would offload nothing of any further one.
    """
    if not (get(config, "fine_grained_activation_offloading") and torch.is_grad_enabled()):
        return
    manager = importlib.import_module(_MODULE).PipelineOffloadManager
    if vars(manager.get_instance()).setdefault("micro_batches", micro_batches) != micro_batches:
        manager.reset_instance()
        manager.get_instance().micro_batches = micro_batches


def of_whole_attention(layer: Any, run: Callable[[Tensor], Any], x: Tensor) -> Any:
    """Run an attention layer that marks no parts, and offload all of it if any part is named."""
    named = layer.config.fine_grained_activation_offloading and layer.config.offload_modules
    if not (layer.training and {"qkv_linear", "core_attn", "attn_proj"} & set(named or ())):
        return run(x)
    interface = importlib.import_module(_MODULE).FineGrainedActivationOffloadingInterface
    group = interface(True, x, "core_attn")
    with group as x:
        result = run(x)
    if isinstance(result, Tensor):
        return group.group_offload(result, forced_released_tensors=[])
    output, bias = result
    return group.group_offload(output, forced_released_tensors=[]), bias
