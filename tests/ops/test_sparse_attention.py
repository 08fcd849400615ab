"""Sparse attention, its indexer and its loss, against dense formulas in fp64."""

import dataclasses

import pytest
import torch

from megatron_npu.ops import sparse_attention
from megatron_npu.ops.hadamard import hadamard
from megatron_npu.ops.sparse_attention import Indexer, Spec, blockwise
from tests.support import DEVICE, Calls, assert_close

pytestmark = pytest.mark.each_backend
SMALL = Spec((20, 1, 9), (20, 1, 33), topk=8, scale=0.3, value_width=16)
KERNELS = {
    "npu_lightning_indexer",
    "npu_sparse_flash_attention",
    "npu_sparse_flash_attention_grad",
    "npu_sparse_lightning_indexer_grad_kl_loss",
}


def operands(spec, heads, width, index_width, dtype=torch.float32):
    """The query and the key, and then the indexer's three."""
    queries, keys = sum(spec.query_lengths), sum(spec.key_lengths)
    shapes = (queries, heads, width), (keys, width), (queries, 16, index_width), (keys, index_width)
    return [x.to(dtype) for x in (*map(torch.randn, shapes), torch.randn(queries, 16) / 16)]


def formula(spec, query, key, index_query, index_key, weights):
    pairs = zip(spec.query_lengths, spec.key_lengths, strict=True)
    is_seen = torch.block_diag(*(torch.ones(q, k).tril(k - q) for q, k in pairs)) > 0
    products = index_query @ index_key.t()
    scores = ((products.relu() if spec.relu else products) * weights[..., None]).sum(1)
    scores = scores.masked_fill(~is_seen, -torch.inf)
    is_chosen = is_seen & (scores >= scores.topk(spec.topk).values[:, -1:])

    def softmax(is_shown):
        logits = query @ key.t() * spec.scale
        return logits.masked_fill(~is_shown[:, None], -torch.inf).softmax(-1)

    among = is_chosen if spec.sparse_loss else is_seen
    target = softmax(among).mean(1).detach()
    guess = scores.masked_fill(~among, -torch.inf).log_softmax(-1)
    loss = (target[among] * (target[among].log() - guess[among])).sum()
    return softmax(is_chosen) @ key[:, : spec.value_width], loss


def ours(spec, query, key, *indexer):
    indices = sparse_attention.select(Indexer(*indexer), spec)
    return sparse_attention.attention(query, key, indices, spec, Indexer(*indexer))


def with_gradients(function, spec, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    output, loss = function(spec, *inputs)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    total = (output * upstream.to(output)).sum() + 3 * loss
    return output, loss, *torch.autograd.grad(total, inputs)


@pytest.mark.parametrize("changes", [{}, {"sparse_loss": False}, {"relu": False}], ids=str)
def test_the_pytorch_form_follows_the_formulas(monkeypatch, changes):
    monkeypatch.setattr(blockwise, "NUMBERS_PER_BLOCK", 1500)
    spec = dataclasses.replace(SMALL, **changes)
    inputs = operands(spec, 4, 24, 8)
    actual = with_gradients(ours, spec, [x.to(DEVICE) for x in inputs])
    expected = with_gradients(formula, spec, [x.double() for x in inputs])
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("sparse_loss", [True, False])
def test_no_tensor_has_all_the_scores(monkeypatch, sparse_loss):
    monkeypatch.setattr(blockwise, "NUMBERS_PER_BLOCK", 2**18)
    spec = Spec((1024,), (1024,), 8, 0.3, 16, sparse_loss=sparse_loss)
    inputs = [x.to(DEVICE) for x in operands(spec, 4, 24, 8)]
    with Calls() as calls:
        with_gradients(ours, spec, inputs)
    assert calls.largest <= 1024 * 1024 / 4


@pytest.mark.npu
def test_the_kernels_run_and_agree_with_the_pytorch_form():
    spec = Spec((8, 24), (8, 1200), topk=1024, scale=0.04, value_width=512)
    inputs = [x.to(DEVICE) for x in operands(spec, 32, 576, 128, torch.bfloat16)]
    with Calls() as calls:
        actual = with_gradients(ours, spec, inputs)
    assert calls.npu == KERNELS
    with Calls() as calls:
        expected = with_gradients(ours, dataclasses.replace(spec, fused=False), inputs)
    assert not calls.npu
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, torch.bfloat16)


def test_the_rotation_is_sylvesters_matrix():
    signs = [[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)]
    x = torch.randn(3, 16)
    assert_close(hadamard(x.to(DEVICE)), x.double() @ torch.tensor(signs).double() / 4)
