"""Training attention, for padded and for packed batches."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_npu.emulator.kernels.attention_scores import (
    UNLIMITED,
    Operands,
    read_bias,
    read_mask,
    read_operands,
    read_slopes,
    require_triangle,
    score_blocks,
    softmax,
)
from megatron_npu.emulator.kernels.registration import kernel, require, require_like

_LANES = 8  # the statistics repeat each value this often
# Arguments that change no result.
_HINTS = ("gen_mask_parallel", "sync", "softmax_in", "numels", "softmax_layout")


def _sequences(operands: Operands, name: str, given: dict[str, Any]) -> list[slice]:
    ends = given.get(name)
    rows = (operands.q if name == "actual_seq_qlen" else operands.k).shape[2]
    if operands.layout != "TND":
        require(not ends, name, "be left out unless the layout is TND")
        return [slice(0, rows)]
    require(ends and len(ends) <= 2048, name, "have 1 to 2048 entries for TND")
    assert isinstance(ends, Sequence)
    require(sorted(ends) == ends and ends[-1] == rows, name, f"rise to {rows}, the input's T")
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends])))


def _blocks(
    operands: Operands,
    dtype: torch.dtype,
    scale: float,
    pse: Tensor | None = None,
    atten_mask: Tensor | None = None,
    sparse_mode: int = 0,
    pre_tockens: int = UNLIMITED,
    next_tockens: int = UNLIMITED,
    inner_precise: int = 0,
    slopes: Tensor | None = None,
    **others: Any,
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield some queries, the keys of their sequence, and the scores between them."""
    sides = [_sequences(operands, f"actual_seq_{side}len", others) for side in ("q", "kv")]
    require(len(sides[0]) == len(sides[1]), "actual_seq_kvlen", "be as long as actual_seq_qlen")
    for name, value in others.items():
        is_unset = value is None or (isinstance(value, str | list) and not value)
        is_known = name in _HINTS or name.startswith("actual_seq")
        require(is_unset or is_known, name, "be left out in the emulator")
    is_packed = operands.layout == "TND"
    if is_packed:
        require(pse is None, "pse", "be left out for TND in the emulator")
        is_sparse = atten_mask is None or sparse_mode >= 2
        require(is_sparse, "sparse_mode", "be from 2 to 4 for TND in the emulator")
    require(pse is None or pse.dtype == dtype, "pse", "have the query's dtype")
    require_triangle(atten_mask, sparse_mode)

    for queries, keys in zip(*sides, strict=True):
        q, k = operands.q[:, :, queries], operands.k[:, :, keys]
        if not q.numel():
            continue
        require(k.numel(), "actual_seq_kvlen", "give every query a key")
        shape = (*q.shape[:3], k.shape[2])
        is_causal = atten_mask is not None and sparse_mode in (2, 3)
        hider = read_mask(shape, atten_mask, sparse_mode, pre_tockens, next_tockens)
        bias = None if pse is None else read_bias(shape, pse, is_causal)
        if slopes is not None:
            bias = read_slopes(shape, slopes, scale)
        may_be_blind = inner_precise == 2 and not is_packed
        for rows, scores in score_blocks(q, k, scale, hider, bias, may_be_blind):
            yield slice(queries.start + rows.start, queries.start + rows.stop), keys, scores


def _memory_order(operands: Operands, given: dict[str, Any]) -> Tensor:
    """The statistics of TND have the shape [T, N], but hold an [N, length] block a sequence.

    With `softmax_layout="TND"` they hold what their shape says.
    """
    places = torch.arange(operands.q.shape[:3].numel()).view(operands.q.shape[:3])
    if layout := given.get("softmax_layout"):
        require(layout == operands.layout == "TND", "softmax_layout", "be empty, or TND for TND")
        return places[0].mT
    sequences = _sequences(operands, "actual_seq_qlen", given)
    order = torch.cat([places[:, :, rows].flatten() for rows in sequences])
    return order.view(places[0].mT.shape if operands.layout == "TND" else places.shape)


def _dropout(keep_prob: float, seed: int, offset: int) -> Callable[[Tensor], Tensor | float]:
    """What dropout multiplies each block by. Backward gets the same from the same seed."""
    require(0 < keep_prob <= 1, "keep_prob", "be in (0, 1]")
    if keep_prob == 1:
        return lambda like: 1.0
    generator = torch.Generator().manual_seed(hash((seed, offset)) % 2**32)
    return lambda like: (torch.rand(like.shape, generator=generator) < keep_prob) / keep_prob


def _draw_from_default_generator() -> tuple[int, int]:
    npu = torch.get_device_module("npu")
    generator = npu.default_generators[npu.current_device()]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return generator.initial_seed() % 2**63, offset


def _require_sink(sink: Tensor | None, heads: int) -> None:
    fits = sink is None or (sink.dtype == torch.float32 and sink.shape == (heads,))
    require(fits, "sink", "be fp32, with an entry for each query head")


def _with_sink(scores: Tensor, sink: Tensor | None) -> Tensor:
    if sink is None:
        return scores
    return torch.cat([scores, sink[:, None, None].expand(*scores.shape[:3], 1)], 3)


@kernel
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    seed: int = 0,
    offset: int = 0,
    sink: Tensor | None = None,
    **given: Any,
) -> tuple[Any, ...]:
    """Return the output, the softmax statistics, and what backward needs to repeat the dropout."""
    operands = read_operands(query, key, value, head_num, input_layout)
    if keep_prob < 1 and not query.is_meta:
        seed, offset = _draw_from_default_generator()
    _require_sink(sink, head_num)
    kept, numels = _dropout(keep_prob, seed, offset), 0
    out = torch.zeros(*operands.q.shape[:3], operands.v.shape[3])
    maximum, total = torch.zeros(2, *operands.q.shape[:3], 1)
    for rows, keys, scores in _blocks(operands, query.dtype, scale, **given):
        weights, maximum[:, :, rows], total[:, :, rows] = softmax(_with_sink(scores, sink))
        weights = weights[..., : scores.shape[3]]
        out[:, :, rows] = (weights * kept(scores)) @ operands.v[:, :, keys]
        numels += scores.numel()
    order = _memory_order(operands, given)
    statistics = (x.take(order)[..., None].repeat_interleave(_LANES, -1) for x in (maximum, total))
    return operands.merge(out, query), *statistics, query.new_empty(0), seed, offset, numels


@kernel
def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    seed: int = 0,
    offset: int = 0,
    sink: Tensor | None = None,
    **given: Any,
) -> tuple[Tensor, ...]:
    """Return the gradients. Like the device, trust the given statistics and output."""
    operands = read_operands(query, key, value, head_num, input_layout)
    like_output = operands.merge(torch.empty(*operands.q.shape[:3], operands.v.shape[3]), query)
    require_like("dy", dy, like_output)
    are_given = not (softmax_max is None or softmax_sum is None or attention_in is None)
    require(
        are_given, "softmax_max', 'softmax_sum' and 'attention_in", "come from the forward call"
    )
    assert softmax_max is not None and softmax_sum is not None and attention_in is not None
    require_like("attention_in", attention_in, like_output)
    order = _memory_order(operands, given)
    maximum, total = torch.zeros(2, *operands.q.shape[:3], 1)
    for name, lanes, read in (
        ("softmax_max", softmax_max, maximum),
        ("softmax_sum", softmax_sum, total),
    ):
        require_like(name, lanes, torch.empty(*order.shape, _LANES, device="meta"))
        read.view(-1).index_copy_(0, order.flatten(), lanes.mean(-1).flatten())

    q, k, v, d_out = operands.q, operands.k, operands.v, operands.split(dy)
    d_q, d_k, d_v = map(torch.zeros_like, (q, k, v))
    d_total = (d_out * operands.split(attention_in)).sum(-1, keepdim=True)
    dropout = _dropout(keep_prob, seed, offset)
    for rows, keys, scores in _blocks(operands, query.dtype, scale_value, **given):
        p, kept = (scores - maximum[:, :, rows]).exp() / total[:, :, rows], dropout(scores)
        d_p = d_out[:, :, rows] @ v[:, :, keys].mT * kept
        d_scores = p * (d_p - d_total[:, :, rows]) * scale_value
        d_q[:, :, rows] = d_scores @ k[:, :, keys]
        d_k[:, :, keys] += d_scores.mT @ q[:, :, rows]
        d_v[:, :, keys] += (p * kept).mT @ d_out[:, :, rows]
    _require_sink(sink, head_num)
    d_sink = query.new_empty(0)
    if sink is not None:
        d_sink = -((sink[:, None, None] - maximum).exp() / total * d_total).sum((0, 2, 3))
    return (
        operands.merge(d_q, query),
        operands.merge(operands.sum_groups(d_k), key),
        operands.merge(operands.sum_groups(d_v), value),
        query.new_empty(0),
        d_sink,
    )


def _in_the_first_versions_terms(pse_type: int = 1, **given: Any) -> dict[str, Any]:
    require(pse_type in (1, 2), "pse_type", "be 1 or 2 in the emulator")
    if pse_type == 2:
        require(given.get("pse") is not None, "pse", "hold the slopes for pse_type 2")
        given["slopes"] = given.pop("pse")
    return {name.replace("_tokens", "_tockens"): value for name, value in given.items()}


@kernel
def npu_fusion_attention_v2(**given: Any) -> tuple[Any, ...]:
    """The same, with ALiBi from slopes."""
    return npu_fusion_attention(**_in_the_first_versions_terms(**given))


@kernel
def npu_fusion_attention_grad_v2(**given: Any) -> tuple[Tensor, ...]:
    """Its results have the gradients of a separate rotary query and key before the sink's."""
    *grads, d_sink = npu_fusion_attention_grad(**_in_the_first_versions_terms(**given))
    return *grads, given["query"].new_empty(0), given["query"].new_empty(0), d_sink
