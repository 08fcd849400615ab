"""Training attention for padded batches, with its full matrix of scores."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_npu.emulator.kernels.registry import kernel, require, require_float, require_like

_UNLIMITED = 2147483647
_LANES = 8  # the statistics repeat each value this often
# For each layout, where B, N, S and D are once H is split into N and D.
_AXES = {"SBH": (1, 2, 0, 3), "BSH": (0, 2, 1, 3), "BSND": (0, 2, 1, 3), "BNSD": (0, 1, 2, 3)}
# Arguments that change no result.
_HINTS = ("gen_mask_parallel", "sync", "softmax_in", "numels")


@dataclass
class _Problem:
    """The operands in fp32, as [B, N, S, D], with a key and a value head per query head."""

    q: Tensor
    k: Tensor
    v: Tensor
    layout: str
    groups: int

    def scores(self, scale: float, hidden: Tensor | None) -> Tensor:
        scores = torch.einsum("bnid,bnjd->bnij", self.q, self.k) * scale
        return scores if hidden is None else torch.where(hidden, -torch.inf, scores)

    def split(self, x: Tensor) -> Tensor:
        return _to_bnsd(x, self.layout, self.q.shape[1])

    def merge(self, x: Tensor, like: Tensor) -> Tensor:
        axes = _AXES[self.layout]
        x = x.permute(*map(axes.index, range(4))).to(like.dtype)
        return x.flatten(2) if like.dim() == 3 else x

    def sum_groups(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.groups, -1)).sum(2)


def _to_bnsd(x: Tensor, layout: str, heads: int) -> Tensor:
    return (x.unflatten(2, (heads, -1)) if x.dim() == 3 else x).permute(_AXES[layout]).float()


def _problem(query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str) -> _Problem:
    require(layout in _AXES, "input_layout", f"be one of {', '.join(_AXES)} in the emulator")
    require_float("query", query)
    for name, operand in (("query", query), ("key", key)):
        require(operand.dtype == query.dtype, name, "have the query's dtype")
        require(operand.dim() == len(layout), name, f"have {len(layout)} dimensions for {layout}")
        require(operand.numel(), name, "not be empty")
    require_like("value", value, key)
    require(0 < heads <= 256, "head_num", "be from 1 to 256")
    require(query.dim() == 4 or query.shape[2] % heads == 0, "head_num", "divide the query's H")
    q = _to_bnsd(query, layout, heads)
    require(q.shape[1] == heads, "head_num", "be the number of query heads")
    width = q.shape[3]
    require(width <= 768, "query", "have a head size up to 768")
    require(
        key.shape[-1] % width == 0 and (key.dim() == 3 or key.shape[3] == width),
        "key",
        "have the query's head size",
    )
    k, v = (_to_bnsd(x, layout, key.shape[-1] // width) for x in (key, value))
    require(len(k) == len(q), "key", "have the query's batch size")
    require(len(q) <= 2_000_000, "query", "have a batch size up to 2000000")
    for name, operand in (("query", q), ("key", k)):
        require(operand.shape[2] <= 1_000_000, name, "have at most 1000000 positions")
    groups = k.shape[1]
    require(heads % groups == 0, "key", "have a number of heads that divides head_num")
    k, v = (x.repeat_interleave(heads // groups, dim=1) for x in (k, v))
    return _Problem(q, k, v, layout, groups)


def _hidden(
    problem: _Problem,
    atten_mask: Tensor | None = None,
    sparse_mode: int = 0,
    pre_tockens: int = _UNLIMITED,
    next_tockens: int = _UNLIMITED,
    inner_precise: int = 0,
    **others: Any,
) -> Tensor | None:
    for name, value in others.items():
        is_unset = value is None or (isinstance(value, str | list) and not value)
        require(is_unset or name in _HINTS, name, "be left out in the emulator")
    if atten_mask is None:
        return None  # and with it sparse_mode is ignored, as on the device
    require(atten_mask.dtype in (torch.bool, torch.uint8), "atten_mask", "be bool or uint8")
    require(sparse_mode in range(5), "sparse_mode", "be from 0 to 4 in the emulator")
    (batch, heads, queries, _), keys = problem.q.shape, problem.k.shape[2]
    ahead = torch.arange(keys) - torch.arange(queries)[:, None]
    if sparse_mode in (0, 1):
        leading = ((), (1, 1), (batch, 1), (batch, heads))
        fits = atten_mask.shape in [(*sizes, queries, keys) for sizes in leading]
        require(fits, "atten_mask", "be [Sq,Skv], [1,1,Sq,Skv], [B,1,Sq,Skv] or [B,N,Sq,Skv]")
        hidden = atten_mask.bool()
        skipped = (ahead > next_tockens) | (ahead < -pre_tockens)
        agrees = sparse_mode == 1 or not (skipped & ~hidden).any()
        require(agrees, "atten_mask", "hide all that pre_tockens and next_tockens skip")
    else:
        is_triangle = torch.equal(
            atten_mask.bool(), torch.ones(2048, 2048, dtype=torch.bool).triu(1)
        )
        require(
            is_triangle, "atten_mask", "be the 2048 by 2048 mask that is True above the diagonal"
        )
        if sparse_mode != 2:
            ahead = ahead - (keys - queries)
        hidden = (ahead > next_tockens) | (ahead < -pre_tockens) if sparse_mode == 4 else ahead > 0
    require(
        inner_precise == 2 or not hidden.all(-1).any(),
        "inner_precise",
        "be 2 if a query sees no key",
    )
    return hidden


def _kept(like: Tensor, keep_prob: float, seed: int, offset: int) -> Tensor | float:
    """What dropout multiplies by. Backward gets the same from the same seed and offset."""
    require(0 < keep_prob <= 1, "keep_prob", "be in (0, 1]")
    if keep_prob == 1:
        return 1.0
    generator = torch.Generator().manual_seed(hash((seed, offset)) % 2**32)
    return (torch.rand(like.shape, generator=generator) < keep_prob) / keep_prob


def _draw_from_default_generator() -> tuple[int, int]:
    npu = torch.get_device_module("npu")
    generator = npu.default_generators[npu.current_device()]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return generator.initial_seed() % 2**63, offset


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
    **masking: Any,
) -> tuple[Any, ...]:
    problem = _problem(query, key, value, head_num, input_layout)
    scores = problem.scores(scale, _hidden(problem, **masking))
    maximum = scores.amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    weights = (scores - maximum).exp()
    total = weights.sum(-1, keepdim=True).clamp(min=1)  # below 1 only where no key is seen
    if keep_prob < 1:
        seed, offset = _draw_from_default_generator()
    out = (weights / total * _kept(scores, keep_prob, seed, offset)) @ problem.v
    statistics = (x.expand(-1, -1, -1, _LANES) for x in (maximum, total))
    return problem.merge(out, query), *statistics, query.new_empty(0), seed, offset, scores.numel()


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
    **masking: Any,
) -> tuple[Tensor, ...]:
    """Like the device, this trusts the statistics and the output that it is given."""
    problem = _problem(query, key, value, head_num, input_layout)
    require_like("dy", dy, query)
    given = not (softmax_max is None or softmax_sum is None or attention_in is None)
    require(given, "softmax_max', 'softmax_sum' and 'attention_in", "come from the forward call")
    assert softmax_max is not None and softmax_sum is not None and attention_in is not None
    scores = problem.scores(scale_value, _hidden(problem, **masking))
    p = (scores - softmax_max[..., :1]).exp() / softmax_sum[..., :1]
    kept, d_out = _kept(scores, keep_prob, seed, offset), problem.split(dy)
    d_p = d_out @ problem.v.mT * kept
    d_scores = p * (d_p - (d_out * problem.split(attention_in)).sum(-1, keepdim=True)) * scale_value
    return (
        problem.merge(d_scores @ problem.k, query),
        problem.merge(problem.sum_groups(d_scores.mT @ problem.q), key),
        problem.merge(problem.sum_groups((p * kept).mT @ d_out), value),
        query.new_empty(0),
        query.new_empty(0),
    )
