"""The router's losses and its expert bias, over a micro-batch's real tokens in any layout.

Megatron's routers count padding as tokens unless they get a mask, which they take from 0.16 and
which no script gives them. With `calculate_per_token_loss` they also weigh a micro-batch's losses
by this rank's rows, and then divide by the tokens that have a target. In those cases Megatron only
chooses the experts, and the losses are computed here.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_npu import compat
from megatron_npu.features import micro_batch
from megatron_npu.log import notice
from megatron_npu.patching import shadowing
from megatron_npu.settings.moe import balancing
from megatron_npu.settings.replaced import BALANCING_LOSS, replacer_of

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe.router import TopKRouter

Routes = tuple[Tensor, Tensor]  # each token's weight for each expert, and whether it goes there
_GLOBAL = "global_aux_loss"


class _Tokens(NamedTuple):
    """The tokens of a micro-batch that count."""

    is_padding: Tensor | None  # [this rank's positions, batch]
    lengths: Tensor  # [batch], over all ranks and without padding
    targets: int | None = None  # those that count in the model's loss, if not all do


def route(
    routing: Callable[..., Routes], router: "TopKRouter", logits: Tensor, **kwargs: Any
) -> Routes:
    """Call Megatron's `routing`, with our losses in the place of its own where those are wrong."""
    tokens = _tokens(router, logits, kwargs.get("padding_mask"))
    if tokens is None:
        return routing(router, logits, **kwargs)
    kwargs.pop("padding_mask", None)
    config = router.config
    coefficients = _coefficients(config)
    with (
        shadowing(config, moe_aux_loss_coeff=_left_to_megatron(config), moe_z_loss_coeff=None),
        shadowing(router, enable_expert_bias=False),  # which only stops it from counting
    ):
        choose = functools.partial(routing, router, **kwargs)
        probs, routing_map = _choose(choose, router, logits, tokens.is_padding)
    if not torch.is_grad_enabled():
        return probs, routing_map
    own_map = _own_rows(router, routing_map, logits)
    if router.enable_expert_bias:
        counts = router.local_tokens_per_expert
        counts += _sum_over_positions(own_map, logits, tokens).sum(0).to(counts.dtype)
    if router.training:
        probs = _with_losses(router, probs, own_map, logits, tokens, coefficients)
    return probs, routing_map


def _tokens(router: "TopKRouter", logits: Tensor, given: Tensor | None) -> _Tokens | None:
    """Say which tokens count, or return None if Megatron's own losses are right."""
    if logits.dim() != 3 or replacer_of(BALANCING_LOSS):
        return None
    known, group = micro_batch.current(), compat.router_group(router)
    positions, batch, _ = logits.shape
    if known is not None and known.is_padding is not None:
        is_padding = known.own_padding
        if len(is_padding) > positions:  # sequence parallelism
            is_padding = is_padding.split(positions)[compat.tensor_parallel_group(router).rank()]
        return _Tokens(is_padding, known.lengths, known.targets)
    if not router.training:
        return None
    if given is not None:
        is_padding = given.view(positions, batch)
        lengths = (~is_padding).sum(0).float()
        dist.all_reduce(lengths, group=group)
        return _Tokens(is_padding, lengths)
    if router.config.calculate_per_token_loss and group.size() > 1:
        return _Tokens(
            None, logits.new_full((batch,), positions * group.size(), dtype=torch.float32)
        )
    return None


def _coefficients(config: "TransformerConfig") -> dict[str, float]:
    """Return the coefficient of each kind of balancing loss that is on."""
    values = config.moe_aux_loss_coeff
    pairs = zip(balancing(config), values if isinstance(values, list) else [values], strict=False)
    return {kind: value for kind, value in pairs if value}


def _left_to_megatron(config: "TransformerConfig") -> float | list[float]:
    """Return `moe_aux_loss_coeff` with only the global loss on, as that keeps running counts."""
    coefficient = _coefficients(config).get(_GLOBAL, 0.0)
    known = micro_batch.current()
    if coefficient and config.calculate_per_token_loss and known and known.is_padding is not None:
        coefficient *= known.targets / int((~known.is_padding).sum())
    values = [coefficient if kind == _GLOBAL else 0.0 for kind in balancing(config)]
    return values if isinstance(config.moe_aux_loss_coeff, list) else values[0]


def _choose(
    choose: Callable[..., Routes],
    router: "TopKRouter",
    logits: Tensor,
    is_padding: Tensor | None,
) -> Routes:
    """Have Megatron choose the experts, so that padding takes no real token's place if it can."""
    config, kinds = router.config, balancing(router.config)
    if is_padding is None:
        return choose(logits)
    tokens_compete = config.moe_expert_capacity_factor is not None or "sinkhorn" in kinds
    if _GLOBAL in kinds and compat.ROUTER_TAKES_PADDING and not tokens_compete:
        return choose(logits, padding_mask=is_padding)
    needs_all_rows = (
        config.moe_pad_expert_input_to_capacity
        or config.moe_token_dispatcher_type == "alltoall_seq"
    )
    if _GLOBAL in kinds or "quantile_balancing" in kinds or (tokens_compete and needs_all_rows):
        notice(
            "With these MoE settings, padding takes part in the routing of real tokens. Use the "
            "balancing type aux_loss or seq_aux_loss, and no capacity factor."
        )
        return choose(logits)
    if not tokens_compete:
        return choose(logits)
    if compat.router_group(router).size() > 1:
        notice(
            "Tokens compete for experts within each context- or sequence-parallel rank, and the "
            "padded length decides which rank holds them. So with a capacity factor or sinkhorn, "
            "the routing still depends on how far a batch is padded."
        )
    rows = (~is_padding).flatten().nonzero().flatten()  # a host sync
    if not len(rows):
        return choose(logits)
    flat = logits.flatten(0, 1)
    probs, routing_map = choose(flat.index_select(0, rows).unsqueeze(1))
    return (
        probs.new_zeros(flat.shape).index_copy(0, rows, probs),
        routing_map.new_zeros(flat.shape).index_copy(0, rows, routing_map),
    )


def _own_rows(router: "TopKRouter", routing_map: Tensor, logits: Tensor) -> Tensor:
    """The dispatcher `alltoall_seq` routes the positions of all tensor-parallel ranks."""
    rows = logits.shape[0] * logits.shape[1]
    if len(routing_map) == rows:
        return routing_map
    return routing_map.split(rows)[compat.tensor_parallel_group(router).rank()]


def _sum_over_positions(values: Tensor, logits: Tensor, tokens: _Tokens) -> Tensor:
    """Sum [rows, width] over this rank's real tokens, into [batch, width] in fp32."""
    values = values.float().view(*logits.shape[:2], -1)
    if tokens.is_padding is not None:
        values = values.masked_fill(tokens.is_padding.unsqueeze(-1), 0)
    return values.sum(0)


def _with_losses(
    router: "TopKRouter",
    probs: Tensor,
    routing_map: Tensor,
    logits: Tensor,
    tokens: _Tokens,
    coefficients: dict[str, float],
) -> Tensor:
    """Attach this rank's share of each loss. The shares of a micro-batch's ranks add up to it."""
    config, flat = router.config, logits.flatten(0, 1)
    total, lengths = tokens.lengths.sum().clamp(min=1), tokens.lengths.clamp(min=1)
    losses: list[tuple[str, Tensor, float]] = []
    if config.moe_z_loss_coeff:
        squares = flat.float().logsumexp(-1).square()
        z_loss = _sum_over_positions(squares, logits, tokens).sum() / total
        losses.append(("z_loss", z_loss, config.moe_z_loss_coeff))
    is_learned = not compat.newer_attribute(router, "is_hash_layer")
    if is_learned and coefficients.keys() & {"aux_loss", "seq_aux_loss"}:
        inputs = compat.balancing_inputs(router, flat, routing_map)
        scores, counts = (_sum_over_positions(x, logits, tokens) for x in inputs)
        if (group := compat.router_group(router)).size() > 1:
            dist.all_reduce(counts, group=group)
        scale = config.num_moe_experts / config.moe_router_topk
        if "aux_loss" in coefficients:
            loss = scale * (scores.sum(0) * counts.sum(0)).sum() / total**2
            losses.append(("load_balancing_loss", loss, coefficients["aux_loss"]))
        if "seq_aux_loss" in coefficients:
            loss = scale * ((scores * counts).sum(1) / lengths**2).mean()
            losses.append(("seq_load_balancing_loss", loss, coefficients["seq_aux_loss"]))
    # A per-token loss is a sum, which Megatron divides by the step's targets in the end.
    weight = (tokens.targets or total) if config.calculate_per_token_loss else 1.0
    for name, loss, coefficient in losses:
        probs = compat.attach_router_loss(router, probs, name, loss, coefficient * weight)
    return probs
