"""Check each way in which we call the attention kernels against the formula that defines it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from megatron_npu.diagnostics.doctor.accuracy import compare, error_of
from megatron_npu.diagnostics.doctor.findings import WrongResultError
from megatron_npu.ops.attention import CAUSAL, FULL, Spec, attention, backward, forward
from megatron_npu.ops.context_parallel.merging import Merged
from megatron_npu.ops.rows import Rows

LENGTH, BATCH, HEADS, GROUPS, WIDTH = 128, 2, 4, 2, 128
SLOPES = (0.5, 0.25, 0.1, 0.01)
PLAIN = Spec(scale=WIDTH**-0.5)
PACKED = replace(PLAIN, window=CAUSAL).packed((40, 1, 87), (40, 1, 87))


def _operands(dtype: torch.dtype, length: int = LENGTH, batch: int = BATCH) -> list[Tensor]:
    return [torch.randn(length, batch, n, WIDTH).to(dtype) for n in (HEADS, GROUPS, GROUPS)]


def _scores(spec: Spec, q: Tensor, k: Tensor) -> Tensor:
    k = k.repeat_interleave(q.shape[2] // k.shape[2], dim=2)
    scores = torch.einsum("ibnd,jbnd->bnij", q, k) * spec.scale
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    if spec.slopes:
        scores = scores + torch.tensor(spec.slopes)[:, None, None] * ahead
    left, right = (len(k) if reach is None else reach for reach in spec.window)
    hidden = (ahead < -left) | (ahead > right)
    if spec.query_lengths:
        hidden |= torch.block_diag(*(torch.ones(n, n) for n in spec.query_lengths)) == 0
    return scores.masked_fill(hidden if spec.mask is None else spec.mask.cpu(), -torch.inf)


def _formula(spec: Spec, q: Tensor, k: Tensor, v: Tensor, kept: Tensor | float = 1) -> Tensor:
    v = v.repeat_interleave(q.shape[2] // v.shape[2], dim=2)
    return torch.einsum("bnij,jbnd->ibnd", _scores(spec, q, k).softmax(-1) * kept, v)


def _with_sinks(spec: Spec, *operands: Tensor) -> float:
    def formula(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        of_keys = _scores(spec, q, k).logsumexp(-1, keepdim=True)
        return _formula(spec, q, k, v, kept=(of_keys - sinks[:, None, None]).sigmoid())

    def ours(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        return attention(q, k, v, replace(spec, sinks=sinks))

    return compare(ours, formula, *operands, (torch.randn(HEADS) + 3).to(operands[0].dtype))


def _compare(spec: Spec, *operands: Tensor) -> float:
    return compare(partial(attention, spec=spec), partial(_formula, spec), *operands)


def attention_errors(dtype: torch.dtype) -> Iterator[float]:
    """Yield the errors of training attention with each of its features."""
    q, k, v = _operands(dtype)
    causal = replace(PLAIN, window=CAUSAL)
    yield _compare(causal, q, k, v)
    yield _compare(causal, q[-32:], k, v)
    mask = torch.rand(BATCH, 1, LENGTH, LENGTH) < 0.3
    yield _compare(replace(PLAIN, mask=mask.cuda()), q, k, v)
    mask = (mask & ~torch.eye(LENGTH, dtype=torch.bool)) | torch.ones_like(mask).triu(1)
    yield _compare(replace(causal, mask=mask.cuda(), may_hide_all_keys=False), q, k, v)
    yield _compare(causal, q, k, v[..., : WIDTH // 2])
    yield _with_sinks(causal, q, k, v)
    yield _compare(replace(PLAIN, window=(5, 0)), q, k, v)
    yield _compare(PACKED, *_operands(dtype, batch=1))
    yield _compare(replace(causal, slopes=SLOPES), q, k, v)
    yield _compare(replace(causal, slopes=SLOPES), q[-32:], k, v)
    yield _compare(replace(PACKED, slopes=SLOPES), *_operands(dtype, batch=1))
    if dtype == torch.bfloat16:  # long enough for the compressed bias
        one_head = (x[:, :, :1] for x in _operands(dtype, 1152, 1))
        yield _compare(replace(causal, slopes=(0.02,)), *one_head)
    yield from _statistics(causal, q, k, v)
    yield from _statistics(PACKED, *_operands(dtype, batch=1))
    yield from _statistics(replace(causal, slopes=SLOPES), q, k, v)
    yield _merged(PLAIN, q, k, v)
    yield _merged(PLAIN.packed((40, 88), (20, 44)), *_operands(dtype, batch=1))
    yield _dropout(q, k, v)


def _merged(spec: Spec, q: Tensor, k: Tensor, v: Tensor) -> float:
    """Attend to the even keys and to the odd ones, and merge the two as ring attention does."""
    even, odd = (forward(q.cuda(), k[n::2].cuda(), v[n::2].cuda(), spec) for n in (0, 1))
    merged = Merged(even, is_packed=bool(spec.query_lengths))
    merged.add(Rows([range(len(q))]), odd)
    expected = _formula(spec, q.double(), k.double(), v.double())
    return error_of("the merged result", merged.result()[0], expected, q.dtype)


def _statistics(spec: Spec, *operands: Tensor) -> Iterator[float]:
    """Check the softmax statistics, which ring attention merges across ranks and hands back."""
    query, key, value = (x.cuda() for x in operands)
    dtype = operands[0].dtype
    q, k, v = (x.double().requires_grad_() for x in operands)
    attended = forward(query, key, value, spec)
    expected = _scores(spec, q, k).logsumexp(-1).permute(2, 0, 1)
    yield error_of("the log-sum-exp", attended.maximum + attended.total.log(), expected, dtype)

    moved = attended._replace(maximum=attended.maximum + 1, total=attended.total / torch.e)
    upstream = torch.randn(q.shape).to(dtype)
    grads = backward(upstream.cuda(), query, key, value, spec, moved)
    wanted = torch.autograd.grad(_formula(spec, q, k, v), (q, k, v), upstream.double())
    for pair in zip(grads, wanted, strict=True):
        yield error_of("a gradient from merged statistics", *pair, dtype)


def _dropout(q: Tensor, k: Tensor, v: Tensor) -> float:
    def dropping(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        torch.cuda.manual_seed(1)
        return attention(query, key, value, replace(PLAIN, dropout=0.25))

    # Equal scores and one-hot values show which weights dropout keeps under this seed.
    one_hot = torch.eye(LENGTH, dtype=q.dtype)[:, None, None].expand_as(v)
    kept = dropping(*(x.cuda() for x in (q * 0, k, one_hot))).cpu().permute(1, 2, 0, 3) != 0
    share = kept.float().mean().item()
    if abs(share - 0.75) > 0.01:
        raise WrongResultError(f"dropout keeps {share:.1%} of the weights, not 75%")
    return compare(dropping, partial(_formula, PLAIN, kept=kept.double() / 0.75), q, k, v)


def decoding_errors(dtype: torch.dtype) -> Iterator[float]:
    """Yield the errors of the inference kernel, for one new query and for several."""
    q, k, v = _operands(dtype)
    for queries in (1, 5):
        mask = (torch.rand(BATCH, 1, queries, LENGTH) < 0.3).cuda()
        for window, hidden in ((CAUSAL, None), ((9, 0), None), (FULL, mask)):
            spec = replace(PLAIN, window=window, mask=hidden, decoding=True)
            actual = attention(q[-queries:].cuda(), k.cuda(), v.cuda(), spec)
            expected = _formula(spec, q[-queries:].double(), k.double(), v.double())
            yield error_of(f"the result for {queries} queries", actual, expected, dtype)
