"""Check sparse attention and its indexer against their formulas, at DeepSeek-V3.2's widths."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_npu.diagnostics.doctor.accuracy import compare, error_of
from megatron_npu.ops.sparse_attention import Indexer, Spec, attention, select

LENGTH, HEADS, INDEX_HEADS, FEW = 48, 32, 8, 16
SPEC = Spec((LENGTH,), (LENGTH,), topk=1024, scale=0.04, value_width=512)
FUTURE = torch.ones(LENGTH, LENGTH, device="cpu").triu(1) > 0


def _index_scores(query: Tensor, key: Tensor, weights: Tensor) -> Tensor:
    return ((query @ key.t()).relu() * weights[..., None]).sum(1).masked_fill(FUTURE, -torch.inf)


def sparse_attention_errors(dtype: torch.dtype) -> Iterator[float]:
    """Yield the errors of the choice of keys, of attention over them, and of the indexer's loss."""
    shapes = (LENGTH, HEADS, 576), (LENGTH, 576), (LENGTH, INDEX_HEADS, 128), (LENGTH, 128)
    query, key, index_query, index_key = (torch.randn(shape).to(dtype) for shape in shapes)
    indexer = Indexer(index_query, index_key, (torch.rand(LENGTH, INDEX_HEADS) / 32).to(dtype))
    scores = _index_scores(*(x.double() for x in indexer))
    indices = select(Indexer(*(x.cuda() for x in indexer)), SPEC)
    best = indices.cpu()[FEW:, :FEW].long()
    yield error_of(
        "the chosen keys' scores", scores[FEW:].gather(1, best), scores[FEW:].topk(FEW)[0], dtype
    )

    indices[:, FEW:] = -1  # so that attention is sparse
    hidden = (indices.cpu()[:, :FEW, None] != torch.arange(LENGTH)).all(1)

    def weights(query: Tensor, key: Tensor) -> Tensor:
        return (query @ key.t() * SPEC.scale).masked_fill(hidden[:, None], -torch.inf).softmax(-1)

    yield compare(
        lambda query, key: attention(query, key, indices, SPEC)[0],
        lambda query, key: weights(query, key) @ key[:, :512],
        query,
        key,
    )

    def loss(*student: Tensor) -> Tensor:
        _, total = attention(query.cuda(), key.cuda(), indices, SPEC, Indexer(*student))
        assert total is not None
        return total.to(dtype)

    def formula(*student: Tensor) -> Tensor:
        target = weights(query.double(), key.double()).mean(1)
        logs = _index_scores(*student).masked_fill(hidden, -torch.inf).log_softmax(-1)
        return (torch.xlogy(target, target) - target * logs.masked_fill(hidden, 0)).sum()

    yield compare(loss, formula, *indexer)
