"""The legacy GPT's mixture of experts: Megatron's MoE layer, under a router with a capacity.

It routes as ModelLink, Ascend's fork of Megatron, does.
"""

from __future__ import annotations

import copy
import functools
import math
from typing import TYPE_CHECKING

import torch
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor

from megatron_npu.features import micro_batch
from megatron_npu.log import notice

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe.router import TopKRouter


_LEAST_CAPACITY = 4


class SwitchMLP(MoELayer):
    """An MoE layer whose experts each take a limited number of tokens, first come first served."""

    def __init__(self, config: TransformerConfig, layer_number: int = 1) -> None:
        config = copy.copy(config)
        config.moe_token_dispatcher_type = "alltoall"
        # This also tells the dispatcher that tokens get dropped.
        config.moe_expert_capacity_factor = config.moe_train_capacity_factor or 1.0
        grouped = config.moe_grouped_gemm
        spec = get_moe_module_spec(grouped, config.num_moe_experts, moe_grouped_gemm=grouped)
        super().__init__(config, spec.submodules)
        self.set_layer_number(layer_number)
        self.router.routing = functools.partial(_route, self.router)


def _route(router: TopKRouter, logits: Tensor, padding_mask: None = None) -> tuple[Tensor, Tensor]:
    """Return each token's weight for each expert, and whether it goes there."""
    config, dtype = router.config, logits.dtype
    if (known := micro_batch.current()) and known.is_padding is not None:
        notice("A legacy router counts padding as tokens, in its capacity and its balancing loss.")
    logits = router.apply_z_loss(logits.view(-1, config.num_moe_experts)).float()
    gates = logits.softmax(-1)
    tokens, experts = logits.shape
    k = config.moe_router_topk
    scores = logits.detach()
    if k == 1 and config.noisy_gate_policy and router.training:  # Gumbel noise
        scores = scores - (-torch.rand_like(scores).log()).log()
    # [k, tokens, experts], so that all first choices queue before the second ones.
    choices = scores.topk(k).indices.t()[..., None] == torch.arange(experts, device=logits.device)
    capacity = math.ceil(k * config.moe_expert_capacity_factor * tokens / experts)
    place = choices.flatten(0, 1).float().cumsum(0).view_as(choices)
    goes = (choices & (place <= max(capacity, _LEAST_CAPACITY))).any(0)
    weights = gates * goes
    if k > 1:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=torch.finfo().eps)
    if router.training and config.moe_aux_loss_coeff and torch.is_grad_enabled():
        balance = experts * (gates.mean(0) * choices[0].float().mean(0)).sum()
        weights = _with_auxiliary_loss(router, weights, balance)
    return weights.to(dtype), goes


def _with_auxiliary_loss(router: TopKRouter, weights: Tensor, balance: Tensor) -> Tensor:
    """Log the load-balancing loss, and attach its gradient to the weights."""
    config = router.config
    moe_utils.save_to_aux_losses_tracker(
        "load_balancing_loss", balance.detach(), router.layer_number, config.num_layers
    )
    # Megatron sums the gradients of the tensor ranks, and may divide by the tokens.
    share = (
        len(weights) if config.calculate_per_token_loss else 1 / config.tensor_model_parallel_size
    )
    return moe_utils.MoEAuxLossAutoScaler.apply(
        weights, balance * config.moe_aux_loss_coeff * share
    )
