"""What Megatron's ways to hide the experts' all-to-all need from our layers and from a script."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from megatron_npu.log import notice
from megatron_npu.settings.options import get

if TYPE_CHECKING:
    from megatron.core.transformer.moe.moe_layer import MoELayer


def prepare(layer: MoELayer) -> None:
    """Set up an MoE layer for the overlaps that its config asks for."""
    if layer.use_shared_expert and layer.shared_expert_overlap:
        # The shared experts' overlapped form has its own collectives. Megatron turns a linear
        # layer's off by an attribute that only Transformer Engine reads.
        for linear in (layer.shared_experts.linear_fc1, layer.shared_experts.linear_fc2):
            linear.explicit_expert_comm = True
    if get(layer.config, "overlap_dispatch_backward_with_experts_wgrad"):
        layer._delayed_wgrad_stream = _weight_gradient_stream()


@functools.cache
def _weight_gradient_stream() -> torch.cuda.Stream:
    """One for all layers, because the allocator keeps memory for each stream."""
    return torch.cuda.Stream()


def fit_to_script(forward_step: Callable[..., Any], models: Sequence[nn.Module]) -> None:
    """Turn the combined 1F1B schedule off if the script cannot give it a plan of the model."""
    if not get(get(models[0], "config"), "overlap_moe_expert_parallel_comm"):
        return
    try:
        inspect.signature(forward_step).bind_partial(return_schedule_plan=True)
    except TypeError:
        notice(
            "The experts' all-to-all is not overlapped with another micro-batch: this script's "
            "forward step takes no return_schedule_plan, as NVIDIA's pretrain_gpt.py does."
        )
        configs = [get(module, "config") for model in models for module in model.modules()]
        for each in configs:
            if get(each, "overlap_moe_expert_parallel_comm"):
                each.overlap_moe_expert_parallel_comm = each.delay_wgrad_compute = False
