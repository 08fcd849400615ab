import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from megatron.core.extensions.transformer_engine import TEDotProductAttention
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType

from megatron_npu.errors import MegatronNpuError
from tests.core.transformer.test_dot_product_attention import build
from tests.harness import workload
from tests.harness.batches import packed_params
from tests.harness.job import Job
from tests.ops.oracle import KERNELS, formula, operands, packed_formula, packed_mask
from tests.support import (
    DEVICE,
    ON_NPU,
    Calls,
    assert_close,
    assert_trains_like,
    check_against_fp64,
)

pytestmark = pytest.mark.each_backend

with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def as_megatron_calls(module, params):
    return lambda *qkv: module(*(x[:, 0] for x in qkv), None, packed_seq_params=params)[:, None]


@pytest.mark.parametrize("level", [0, 2])
@with_fixtures
@given(
    kind=st.sampled_from([DotProductAttention, TEDotProductAttention]),
    sizes=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 3)), max_size=4),
    is_padded=st.booleans(),
    tail=st.integers(0, 2),
    causal=st.booleans(),
    window=st.sampled_from([None, (2, 0), (1, 3)]),
)
def test_packed_sequences(model_parallel, level, kind, sizes, is_padded, tail, causal, window):
    lengths = [5, *(n for n, _ in sizes)]
    padded = [5, *(n + more * is_padded for n, more in sizes)]
    mask_type = AttnMaskType.causal if causal else AttnMaskType.padding
    module = build(kind, mask_type, window_size=window, optimization_level=level)
    left, right = window or (None, None)
    check_against_fp64(
        as_megatron_calls(module, packed_params(lengths, padded if is_padded else None)),
        lambda *qkv: packed_formula(
            *qkv, (left, 0 if causal else right), [*lengths, 0], [*padded, tail]
        ),
        *operands(*[sum(padded) + tail] * 2, 1),
        kernels=KERNELS if level else (),
    )


def test_packed_cross_attention(model_parallel):
    params = packed_params([3, 5])
    params.cu_seqlens_kv, params.max_seqlen_kv = packed_params([6, 2]).cu_seqlens_kv, 6
    check_against_fp64(
        as_megatron_calls(build(mask_type=AttnMaskType.padding), params),
        lambda *qkv: formula(*qkv, mask=packed_mask((None, None), [3, 5], [6, 2])),
        *operands(8, 8, 1),
        kernels=KERNELS,
    )


@pytest.mark.releases(since="0.15", reason="softmax offsets came with 0.15")
def test_megatrons_own_attention_keeps_packed_sequences_apart(model_parallel):
    module, inputs = build(softmax_type="off-by-one"), [x.to(DEVICE) for x in operands(9, 9, 1)]
    apart = [module(*parts, None) for parts in zip(*(x.split([4, 5]) for x in inputs), strict=True)]
    assert_close(as_megatron_calls(module, packed_params([4, 5]))(*inputs), torch.cat(apart))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_lengths_reach_the_host_once_for_all_layers(model_parallel, monkeypatch, mode):
    model, reads, tolist = workload.make_model(Job(layers=3)), [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: reads.append(x) or tolist(x))
    with mode(), Calls() as calls:
        tokens = torch.arange(32).cuda()[None]
        model(tokens, tokens, None, packed_seq_params=packed_params([9, 20, 3]))
    assert (len(reads), calls.counts["aten::_local_scalar_dense"]) == (1, 0)
    assert calls.counts["aten::cos"] == 1
    assert calls.counts["npu::npu_rotary_mul"] == 6 * ON_NPU


@pytest.mark.parametrize("job", [Job(), Job("gpt2", impl="local")], ids=["llama", "gpt2"])
def test_a_packed_batch_trains_as_stock_does_with_a_mask(oracle, ranks, job):
    job, expected = oracle(job.but(documents=(9, 1, 22)))
    recomputed = {"recompute_granularity": "selective"}
    history = ranks(2).call(workload.train, job.but(packed=True, config=recomputed))
    assert_trains_like(history, expected)


def test_lengths_that_a_host_refills_unseen_are_read_again(model_parallel):
    model, tokens = workload.make_model(Job(layers=1)), torch.arange(32).cuda()[None]
    reused, fresh = packed_params([8, 24]), packed_params([20, 12])
    model(tokens, tokens, None, packed_seq_params=reused)
    reused.cu_seqlens_q.data.copy_(fresh.cu_seqlens_q)
    assert_close(*(model(tokens, tokens, None, packed_seq_params=p) for p in (reused, fresh)))


def ends(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cu_seqlens_q": ends(4, 12)}, "start at 0 and never fall"),
        ({"cu_seqlens_q": ends(0, 8, 4)}, "start at 0 and never fall"),
        ({"cu_seqlens_q": ends(0, 8, 13)}, "ends at 13, but the batch has 12"),
        ({"cu_seqlens_q_padded": ends(0, 3, 12)}, "at least its own length"),
        ({"cu_seqlens_kv": ends(0, 4, 8, 12)}, "as many sequences"),
        ({"max_seqlen_q": 4}, "max_seqlen_q is 4, but a sequence has 8"),
        ({"qkv_format": "sbhd"}, "needs qkv_format='thd'"),
    ],
)
def test_lengths_that_do_not_fit_are_refused(model_parallel, changes, message):
    params = PackedSeqParams(**vars(packed_params([4, 8])) | changes)
    with pytest.raises(MegatronNpuError, match=message):
        as_megatron_calls(build(), params)(*(x.to(DEVICE) for x in operands(batch=1)))
