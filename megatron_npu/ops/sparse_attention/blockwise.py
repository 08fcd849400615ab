"""Sparse attention in plain operators, a few queries at a time, so that no scores are held."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.ops.dispatch import accumulation_type
from megatron_npu.ops.recomputed import recomputed, saving_in_place
from megatron_npu.ops.sparse_attention.spec import Indexer, Spec

NUMBERS_PER_BLOCK = 2**24


class _Block(NamedTuple):
    """Some queries of one sequence, and its keys up to the last of them."""

    queries: slice
    keys: slice

    def future(self, device: torch.device) -> Tensor:
        queries, keys = (rows.stop - rows.start for rows in self)
        positions = torch.arange(keys, dtype=torch.int32, device=device)
        return positions > positions[keys - queries :, None]


def _blocks(spec: Spec, numbers_per_query: int) -> Iterator[_Block]:
    size, first_query, first_key = max(NUMBERS_PER_BLOCK // numbers_per_query, 1), 0, 0
    for queries, keys in zip(spec.query_lengths, spec.key_lengths, strict=True):
        for start in range(0, queries, size):
            stop = min(start + size, queries)
            seen = slice(first_key, first_key + keys - queries + stop)
            yield _Block(slice(first_query + start, first_query + stop), seen)
        first_query, first_key = first_query + queries, first_key + keys


def _wide(x: Tensor) -> Tensor:
    return x.to(accumulation_type(x))


def _products(query: Tensor, key: Tensor) -> Tensor:
    """Return [queries, heads, keys], for keys that all queries share or that each has chosen."""
    return _wide(query) @ _wide(key).mT


def _index_scores(query: Tensor, key: Tensor, weights: Tensor, relu: bool) -> Tensor:
    products = _products(query, key)
    return (_wide(weights).unsqueeze(1) @ (products.relu() if relu else products)).squeeze(1)


def _chosen(key: Tensor, indices: Tensor) -> Tensor:
    """Return [queries, chosen, width], summing its gradient in fp32."""
    return _wide(key).index_select(0, indices.clamp(min=0).flatten()).unflatten(0, indices.shape)


def _probabilities(query: Tensor, key: Tensor, hidden: Tensor, scale: float) -> Tensor:
    return (_products(query, key) * scale).masked_fill(hidden.unsqueeze(1), -torch.inf).softmax(-1)


@torch.no_grad()
def select(indexer: Indexer, spec: Spec) -> Tensor:
    """Return each query's best keys, counted within its sequence, and then -1 if it has too few."""
    query, key, weights = indexer
    parts = []
    for block in _blocks(spec, query.shape[1] * max(spec.key_lengths)):
        rows, future = block.queries, block.future(query.device)
        scores = _index_scores(query[rows], key[block.keys], weights[rows], spec.relu)
        best, indices = scores.masked_fill(future, -torch.inf).topk(min(spec.topk, len(scores[0])))
        indices = indices.int().masked_fill(best == -torch.inf, -1)
        parts.append(F.pad(indices, (0, spec.topk - indices.shape[1]), value=-1))
    return torch.cat(parts)


def _in_use(indices: Tensor, block: _Block) -> Tensor:
    return indices[block.queries, : block.keys.stop - block.keys.start]


def attention(query: Tensor, key: Tensor, indices: Tensor, spec: Spec) -> Tensor:
    """Return the output [queries, heads, value_width]. Backward computes each block again."""

    def attend(query: Tensor, key: Tensor, indices: Tensor) -> Tensor:
        chosen = _chosen(key, indices)
        weights = _probabilities(query, chosen, indices < 0, spec.scale)
        return (weights @ chosen[..., : spec.value_width]).to(query.dtype)

    blocks = list(_blocks(spec, spec.topk * max(query.shape[1:])))
    queries = query.split([block.queries.stop - block.queries.start for block in blocks])
    return torch.cat(
        [
            recomputed(attend, own, key[block.keys], _in_use(indices, block))
            for own, block in zip(queries, blocks, strict=True)
        ]
    )


def indexer_loss(
    query: Tensor, key: Tensor, indexer: Indexer, indices: Tensor, spec: Spec
) -> tuple[Tensor, Indexer]:
    """Return the sum of the queries' KL divergences, and its gradient for the indexer."""
    grads = Indexer(*(torch.zeros_like(_wide(x)) for x in indexer))
    total = grads.key.new_zeros(())
    heads = max(query.shape[1], indexer.query.shape[1])
    sparse_numbers = spec.topk * max(heads, query.shape[2])
    for block in _blocks(
        spec, sparse_numbers if spec.sparse_loss else heads * max(spec.key_lengths)
    ):
        places = block.queries, block.keys, block.queries
        leaves = [
            _wide(x[at]).detach().requires_grad_() for x, at in zip(indexer, places, strict=True)
        ]
        with torch.enable_grad(), saving_in_place():
            seen, own_key = key[block.keys], leaves[1]
            if spec.sparse_loss:
                chosen = _in_use(indices, block)
                seen, own_key, hidden = _chosen(seen, chosen), _chosen(own_key, chosen), chosen < 0
            else:
                hidden = block.future(key.device)
            target = _probabilities(query[block.queries], seen, hidden, spec.scale).mean(1)
            scores = _index_scores(leaves[0], own_key, leaves[2], spec.relu)
            logs = scores.masked_fill(hidden, -torch.inf).log_softmax(-1).masked_fill(hidden, 0)
            loss = (target * (target.clamp(min=1e-30).log() - logs)).sum()
        for grad, at, part in zip(grads, places, torch.autograd.grad(loss, leaves), strict=True):
            grad[at] += part
        total += loss.detach()
    return total, Indexer(*(grad.to(x.dtype) for grad, x in zip(grads, indexer, strict=True)))
