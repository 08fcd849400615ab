"""The lightning indexer, sparse FlashAttention and the indexer's loss, for the layout TND."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_npu.emulator.kernels.registration import kernel, require, require_like

_IN_THOUSANDS = range(1024, 8193, 1024)


def _check_operands(query: Tensor, **others: Tensor | None) -> None:
    require(query.dtype in (torch.float16, torch.bfloat16), "query", "be fp16 or bf16")
    for name, x in {"query": query, **others}.items():
        require(x is not None and x.dtype == query.dtype, name, "have the query's dtype")
        require(x is not None and x.is_contiguous() and x.numel(), name, "be contiguous and filled")


def _check_indexer(query: Tensor, key: Tensor, weights: Tensor) -> None:
    _check_operands(query, key=key, weights=weights)
    require(query.dim() == 3 and query.shape[2] == 128, "query", "be [T, N, 128]")
    require(query.shape[1] <= 64, "query", "have at most 64 heads")
    require(key.shape[1:] == (1, 128), "key", "be [T, 1, 128]")
    require(weights.shape == query.shape[:2], "weights", "be [T, N]")


def _check_attention(
    query: Tensor, key: Tensor, query_rope: Tensor | None, key_rope: Tensor | None, indices: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the whole query and key, in fp32."""
    _check_operands(query, key=key, query_rope=query_rope, key_rope=key_rope)
    assert query_rope is not None and key_rope is not None
    require(query.dim() == 3 and query.shape[2] == 512, "query", "be [T, N, 512]")
    require(query.shape[1] in [2**n for n in range(8)], "query", "have 1, 2, 4 ... 128 heads")
    require(key.shape[1:] == (1, 512), "key", "be [T, 1, 512]")
    require(query_rope.shape == (*query.shape[:2], 64), "query_rope", "be [T, N, 64]")
    require(key_rope.shape == (len(key), 1, 64), "key_rope", "be [T, 1, 64]")
    fits = indices.dtype == torch.int32 and indices.shape[:2] == (len(query), 1)
    require(fits and indices.is_contiguous(), "sparse_indices", "be contiguous int32 [T, 1, K]")
    return torch.cat([query, query_rope], -1).float(), torch.cat([key, key_rope], -1)[:, 0].float()


def _reach(
    query_ends: Tensor | Sequence[int] | None, key_ends: Tensor | Sequence[int] | None, *totals: int
) -> tuple[Tensor, Tensor]:
    """Return for each query the first key of its sequence, and the last that it may see."""
    sides = []
    for ends, total in zip((query_ends, key_ends), totals, strict=True):
        require(ends is not None, "actual_seq_lengths", "be given for TND")
        assert ends is not None
        if isinstance(ends, Tensor):
            require(ends.dtype == torch.int32, "actual_seq_lengths", "be int32")
            ends = [total] if ends.is_meta else ends.tolist()
        require(ends[-1] == total, "actual_seq_lengths", "be cumulative, and end at T")
        sides.append(itertools.pairwise([0, *ends]))
    firsts, lasts = [], []
    for (start, stop), (first, end) in zip(*sides, strict=True):
        require(0 < stop - start <= end - first, "actual_seq_lengths", "give each query a key")
        firsts.append(torch.full((stop - start,), first))
        lasts.append(torch.arange(end - (stop - start), end))
    return torch.cat(firsts)[:, None], torch.cat(lasts)[:, None]


def _is_chosen(indices: Tensor, reach: tuple[Tensor, Tensor], keys: int) -> Tensor:
    """Return [queries, keys]. A key after a query's own stays hidden even if it is listed."""
    indices, (first, last) = indices[:, 0], reach
    is_valid = indices >= 0
    if not indices.is_meta:
        is_in_front = not (is_valid[:, 1:] & ~is_valid[:, :-1]).any()
        require(is_in_front, "sparse_indices", "have its valid entries first")
    columns = torch.where(is_valid & (indices + first <= last), indices + first, keys)
    return torch.zeros(len(indices), keys + 1).scatter(1, columns, 1)[:, :keys] > 0


def _scores(query: Tensor, key: Tensor, is_chosen: Tensor, scale: float) -> Tensor:
    return (query @ key.t() * scale).masked_fill(~is_chosen[:, None], -torch.inf)


def _probabilities(scores: Tensor, maximum: Tensor, total: Tensor) -> Tensor:
    for statistic in (maximum, total):
        require_like("softmax_max' and 'softmax_sum", statistic, scores[None, :, :, 0])
    return (scores - maximum[0, ..., None]).exp() / total[0, ..., None]


@kernel
def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
) -> tuple[Tensor, Tensor]:
    """Return each query's best keys, and no scores."""
    require(layout_query == layout_key == "TND", "layout_query", "be TND in the emulator")
    _check_indexer(query, key, weights)
    is_allowed = 1 <= sparse_count <= 2048 or sparse_count in _IN_THOUSANDS
    require(is_allowed, "sparse_count", "be up to 2048, or a multiple of 1024 up to 8192")
    first, last = _reach(actual_seq_lengths_query, actual_seq_lengths_key, len(query), len(key))
    scores = ((query.float() @ key[:, 0].float().t()).relu() * weights[..., None]).sum(1)
    columns = torch.arange(len(key))
    scores = scores.masked_fill((columns < first) | (columns > last), -torch.inf)
    order = scores.argsort(dim=1, descending=True, stable=True)[:, :sparse_count] - first
    order = torch.nn.functional.pad(order, (0, sparse_count - order.shape[1]))
    indices = torch.where(torch.arange(sparse_count) <= last - first, order, -1)
    return indices.int()[:, None], query.new_empty(0)


@kernel
def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    attention_mode: int = 0,
    return_softmax_lse: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, and the softmax's maximum and sum as [1, T, N]."""
    require(layout_query == layout_kv == "TND", "layout_query", "be TND in the emulator")
    require(attention_mode == 2, "attention_mode", "be 2")
    require(return_softmax_lse, "return_softmax_lse", "be True in the emulator")
    require_like("value", value, key)
    q, k = _check_attention(query, key, query_rope, key_rope, sparse_indices)
    reach = _reach(actual_seq_lengths_query, actual_seq_lengths_kv, len(q), len(k))
    scores = _scores(q, k, _is_chosen(sparse_indices, reach, len(k)), scale_value)
    maximum = scores.amax(-1)
    total = (scores - maximum[..., None]).exp().sum(-1)
    output = scores.softmax(-1) @ value[:, 0].float()
    return output.to(query.dtype), maximum[None], total[None]


@kernel
def npu_sparse_flash_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    d_out: Tensor,
    out: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    scale_value: float,
    sparse_block_size: int,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    actual_seq_qlen: Tensor | None = None,
    actual_seq_kvlen: Tensor | None = None,
    layout: str = "BSND",
    attention_mode: int = 0,
) -> tuple[Tensor, ...]:
    """Return the gradients of the query, the key, the value and the two rotary parts."""
    require(layout == "TND", "layout", "be TND in the emulator")
    require(sparse_block_size == 1, "sparse_block_size", "be 1 in the emulator")
    _check_operands(query, d_out=d_out, out=out)
    q, k = _check_attention(query, key, query_rope, key_rope, sparse_indices)
    reach = _reach(actual_seq_qlen, actual_seq_kvlen, len(q), len(k))
    scores = _scores(q, k, _is_chosen(sparse_indices, reach, len(k)), scale_value)
    p, dy = _probabilities(scores, softmax_max, softmax_sum), d_out.float()
    ds = p * (dy @ value[:, 0].float().t() - (dy * out).sum(-1, keepdim=True)) * scale_value
    dq = ds @ k
    dk, dv = (torch.einsum("thk,thd->kd", *pair)[:, None] for pair in ((ds, q), (p, dy)))
    grads = dq[..., :512], dk[..., :512], dv, dq[..., 512:], dk[..., 512:]
    return tuple(grad.to(query.dtype) for grad in grads)


@kernel
def npu_sparse_lightning_indexer_grad_kl_loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    sparse_indices: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    scale_value: float,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    actual_seq_qlen: list[int] | None = None,
    actual_seq_klen: list[int] | None = None,
    layout: str = "BSND",
) -> tuple[Tensor, ...]:
    """Return the gradients of the indexer's query, key and weights, and the summed loss."""
    require(layout == "TND", "layout", "be TND in the emulator")
    _check_indexer(query_index, key_index, weights)
    require(query_index.shape[1] in (8, 16, 32, 64), "query_index", "have 8, 16, 32 or 64 heads")
    require(query.shape[1] in (32, 64, 128), "query", "have 32, 64 or 128 heads")
    require(sparse_indices.shape[2] in _IN_THOUSANDS, "sparse_indices", "have 1024 to 8192 keys")
    q, k = _check_attention(query, key, query_rope, key_rope, sparse_indices)
    reach = _reach(actual_seq_qlen, actual_seq_klen, len(q), len(k))
    for ends, most in ((actual_seq_qlen or [], 2**13), (actual_seq_klen or [], 2**17)):
        longest = max(stop - start for start, stop in itertools.pairwise([0, *ends]))
        limit = "have at most 256 sequences, of 8K queries and 128K keys"
        require(len(ends) <= 256 and longest <= most, "actual_seq_qlen", limit)
    is_chosen = _is_chosen(sparse_indices, reach, len(k))
    target = _probabilities(_scores(q, k, is_chosen, scale_value), softmax_max, softmax_sum).sum(1)
    target = target / target.sum(-1, keepdim=True)

    qi, ki, w = query_index.float(), key_index[:, 0].float(), weights.float()[..., None]
    rectified = (qi @ ki.t()).relu()
    guess = (rectified * w).sum(1).masked_fill(~is_chosen, -torch.inf).softmax(-1)
    loss = (torch.xlogy(target, target) - torch.xlogy(target, guess.clamp(min=1e-38))).sum()
    d_scores = (guess - target)[:, None]
    d_products = d_scores * w * (rectified > 0)
    d_key = torch.einsum("thk,thd->kd", d_products, qi)[:, None]
    grads = d_products @ ki, d_key, (d_scores * rectified).sum(-1)
    return *(grad.to(query.dtype) for grad in grads), loss[None]
