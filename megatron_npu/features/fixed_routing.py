"""`fix_router`: give every expert the same load, to measure a model that is not trained yet."""

import functools

import torch
from torch import Tensor


def in_turn(probs: Tensor, topk: int) -> tuple[Tensor, Tensor]:
    """Move token t's weights [tokens, experts], the largest first, to the experts from t * topk."""
    chosen = _experts_in_turn(*probs.shape, topk, probs.device)
    moved = torch.zeros_like(probs).scatter(1, chosen, probs.topk(topk).values)
    return moved, torch.zeros_like(probs).scatter(1, chosen, 1) > 0


@functools.lru_cache(maxsize=8)
def _experts_in_turn(tokens: int, experts: int, topk: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.arange(tokens * topk, device=device).view(tokens, topk) % experts
