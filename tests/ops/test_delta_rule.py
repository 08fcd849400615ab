"""The chunked gated delta rule and its convolution, against one token after the other in fp64."""

import functools

import pytest
import torch
import torch.nn.functional as F

from megatron_npu.ops import delta_rule
from megatron_npu.ops.causal_conv import causal_conv_silu
from tests.support import DEVICE, Calls, assert_close, check_against_fp64

pytestmark = pytest.mark.each_backend
LENGTH = 300
# Documents that end inside a chunk, with one, and with a span.
DOCUMENTS = torch.tensor([[0] * 64 + [1] + [2] * 63 + [3] * 172, [4] * 70 + [5] * 200 + [6] * 30])
with_documents = pytest.mark.parametrize("documents", [None, DOCUMENTS], ids=["whole", "packed"])


def recurrence(documents, q, k, v, g, beta):
    state, outputs = q.new_zeros(*q[:, 0].shape, v.shape[-1]), []
    for t in range(q.shape[1]):
        if documents is not None and t:
            state = state * (documents[:, t] == documents[:, t - 1]).view(-1, 1, 1, 1)
        state = state * g[:, t, :, None, None].exp()
        error = v[:, t] - (state * k[:, t, ..., None]).sum(2)
        state = state + (beta[:, t, :, None] * k[:, t])[..., None] * error[:, :, None]
        outputs.append((state * q[:, t, ..., None]).sum(2) / 2)
    return torch.stack(outputs, 1)


def operands(length=LENGTH):
    q, k = F.normalize(torch.randn(2, 2, length, 2, 8), dim=-1)
    g = -torch.rand(2, length, 2) * torch.tensor([0.01, 1])
    return [q, k, torch.randn(2, length, 2, 4), g, torch.rand(2, length, 2)]


def on_device(documents):
    return None if documents is None else documents.int().to(DEVICE)


def chunked(documents):
    return functools.partial(delta_rule.gated_delta_rule, scale=0.5, documents=on_device(documents))


@with_documents
def test_the_chunks_give_the_recurrence(monkeypatch, documents):
    monkeypatch.setattr(delta_rule, "SPAN", 128)
    check_against_fp64(chunked(documents), functools.partial(recurrence, documents), *operands())


def test_a_key_that_repeats_loses_no_precision():
    q, k, v, g, beta = operands(128)
    inputs = q, k[:, :1].expand_as(k).clone(), v, g / 100, 0.9 + beta / 10
    actual = chunked(None)(*(x.to(DEVICE) for x in inputs))
    assert_close(actual, recurrence(None, *(x.double() for x in inputs)))


def test_a_further_chunk_costs_one_gemm_and_keeps_nothing():
    def run(length):
        inputs, kept = [x.to(DEVICE).requires_grad_() for x in operands(length)], []
        saving = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()), id)
        with Calls() as calls, saving:
            chunked(None)(*inputs)
        assert sum(kept) < 1.2 * sum(x.numel() for x in inputs)
        return calls.counts

    more = run(1024) - run(512)
    assert more == {"aten::baddbmm": 8}


@with_documents
def test_the_convolution_is_conv1d_on_each_document(documents):
    def formula(x, weight, bias):
        def convolve(rows):
            padded = F.pad(rows.t(), (3, 0))
            return F.silu(F.conv1d(padded, weight[:, None], bias, groups=len(weight))).t()

        sizes = [LENGTH] * 2 if documents is None else documents.flatten().bincount().tolist()
        return torch.cat([*map(convolve, x.flatten(0, 1).split(sizes))]).view_as(x)

    inputs = torch.randn(2, LENGTH, 6), torch.randn(6, 4), torch.randn(6)
    ours = functools.partial(causal_conv_silu, documents=on_device(documents))
    check_against_fp64(ours, formula, *inputs)
