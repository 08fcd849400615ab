"""`moe_router_group_score_topk`: by how many of its best experts a group of experts is scored.

Megatron ties that number to how many experts and groups a token chooses. DeepSeek-V2 has 1 and V3
has 2, whatever those are.
"""

from contextlib import AbstractContextManager
from contextvars import ContextVar

import torch
from torch import Tensor

from megatron_npu.patching import holding
from megatron_npu.settings import options

_best_per_group: ContextVar[int | None] = ContextVar("best_per_group", default=None)


def scored_as_in(config: object) -> AbstractContextManager[None]:
    """Go around a router's choice, whose helper functions do not get its config."""
    return holding(_best_per_group, options.value(config, "moe_router_group_score_topk"))


def are_scored_otherwise() -> bool:
    return _best_per_group.get() is not None


def best_experts(scores: Tensor, topk: int, groups: int, chosen: int) -> tuple[Tensor, Tensor]:
    """Return the `topk` of scores [tokens, experts] and their places, in the `chosen` groups."""
    count, by_group = _best_per_group.get(), scores.unflatten(1, (groups, -1))
    assert count is not None
    merits = by_group.detach().topk(count).values.sum(2)
    is_chosen = torch.zeros_like(merits).scatter_(1, merits.topk(chosen).indices, 1)
    return by_group.masked_fill(is_chosen[..., None] == 0, -torch.inf).flatten(1).topk(topk)
