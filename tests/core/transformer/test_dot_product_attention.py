from unittest import mock

import pytest
import torch
from megatron.core import tensor_parallel
from megatron.core.extensions.transformer_engine import TEDotProductAttention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType

from megatron_npu.errors import OptionError
from megatron_npu.ops.attention import npu_calls
from tests.harness import workload
from tests.harness.job import Job
from tests.ops.oracle import KERNELS, SCALE, SECOND_VERSION, formula, operands
from tests.support import (
    DEVICE,
    ON_NPU,
    Calls,
    assert_close,
    assert_trains_like,
    check_against_fp64,
)

pytestmark = [pytest.mark.usefixtures("model_parallel"), pytest.mark.each_backend]
FUTURE = torch.ones(12, 12, dtype=torch.bool).triu(1)
PADDING = (torch.arange(12) >= torch.tensor([[12], [9]]))[:, None, None]
DOCUMENTS = FUTURE | ((torch.arange(12) >= 5)[:, None] & (torch.arange(12) < 5))


def build(kind=TEDotProductAttention, mask_type=AttnMaskType.causal, dropout=0.0, **config):
    config = workload.make_config(Job(dropout=dropout, config=config))
    return kind(
        config=config,
        layer_number=3,
        attn_mask_type=mask_type,
        attention_type="self",
        softmax_scale=SCALE,
    )


def check(module, mask, hidden, fused=True):
    on_device = None if mask is None else mask.to(DEVICE)
    check_against_fp64(
        lambda *qkv: module(*qkv, on_device),
        lambda *qkv: formula(*qkv, mask=hidden),
        *operands(),
        kernels=KERNELS if fused else (),
    )


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize("kind", [DotProductAttention, TEDotProductAttention])
@pytest.mark.parametrize(
    ("mask_type", "mask", "hidden"),
    [
        (AttnMaskType.causal, None, FUTURE),
        (AttnMaskType.causal, FUTURE[None, None], FUTURE),
        (AttnMaskType.causal, DOCUMENTS, DOCUMENTS),
        (AttnMaskType.causal, DOCUMENTS.expand(2, 1, 12, 12), DOCUMENTS),
        (AttnMaskType.causal, PADDING, PADDING | FUTURE),
        (AttnMaskType.padding, PADDING, PADDING),
        (AttnMaskType.padding, PADDING.to(torch.uint8), PADDING),
        (AttnMaskType.no_mask, None, None),
    ],
    ids=["none", "triangle", "2-D", "4-D", "causal padding", "padding", "uint8", "full"],
)
def test_masks(mask_type, mask, hidden, kind, level):
    check(build(kind, mask_type, optimization_level=level), mask, hidden, fused=level > 0)


def test_a_local_layer_lets_the_mask_show_a_prefix_and_a_te_layer_does_not():
    prefix = (FUTURE & (torch.arange(12) >= 4))[None, None]
    check(build(DotProductAttention), prefix, prefix)
    check(build(TEDotProductAttention), prefix, FUTURE)


def test_a_causal_te_layer_ignores_a_tokenizers_mask_as_te_does():
    check(build(), ~PADDING[:, 0, 0], FUTURE)


def test_a_mask_is_read_once_for_all_layers():
    inputs, mask = [x.to(DEVICE) for x in operands()], FUTURE[None, None].to(DEVICE)
    first, second = build(), build()
    with Calls() as calls:
        first(*inputs, mask), second(*inputs, mask)
    assert calls.counts["aten::stack"] == 1


@pytest.mark.parametrize(
    ("mask", "message"), [(PADDING[:, 0, 0], "does not broadcast"), (FUTURE.float(), "is boolean")]
)
def test_ambiguous_masks_are_refused(mask, message):
    with pytest.raises(OptionError, match=message):
        build(DotProductAttention)(*(x.to(DEVICE) for x in operands()), mask.to(DEVICE))


def test_query_key_layer_scaling_cancels():
    check(build(apply_query_key_layer_scaling=True), None, FUTURE)


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize("mask", [None, DOCUMENTS], ids=["alone", "with a mask"])
def test_a_sliding_window(mask, level):
    hidden = (FUTURE if mask is None else mask) | torch.ones_like(FUTURE).tril(-4)
    check(build(window_size=(3, 0), optimization_level=level), mask, hidden, fused=level > 0)


@pytest.mark.releases(since="0.15", reason="softmax offsets came with 0.15")
def test_a_softmax_offset_is_fused(notices):
    def with_a_sink(query, key, value):  # one more key, with score 0 and value 0
        key, value = (torch.cat([torch.zeros_like(x[:1]), x]) for x in (key, value))
        return formula(query, key, value, causal=True)

    module = build(softmax_type="off-by-one")
    check_against_fp64(
        lambda *qkv: module(*qkv, None), with_a_sink, *operands(), kernels=SECOND_VERSION
    )
    assert not notices()


@pytest.mark.releases(since="0.15", reason="softmax offsets came with 0.15")
def test_learned_sinks_start_initialised_and_on_the_device():
    module = build(softmax_type="learnable", init_method=torch.nn.init.ones_)
    sinks = module.get_parameter("softmax_offset")
    assert (sinks.device, sinks.unique().tolist()) == (torch.empty(0, device=DEVICE).device, [1])


@pytest.mark.releases(since="0.15", reason="softmax offsets came with 0.15")
def test_learned_sinks_train_as_stock_on_tensor_ranks(oracle, ranks):
    job, expected = oracle(Job(tp=2, moe={"softmax_type": "learnable"}))
    assert_trains_like(ranks(2).call(workload.train, job), expected)


@pytest.mark.npu
@pytest.mark.parametrize("hides_a_query", [False, True])
def test_the_slow_mode_for_blind_queries_runs_only_if_there_are_any(hides_a_query):
    mask = DOCUMENTS.clone()
    mask[..., 3, :] |= hides_a_query
    with mock.patch.object(npu_calls, "masking", wraps=npu_calls.masking) as masking:
        check_against_fp64(
            lambda *qkv: build()(*qkv, mask.to(DEVICE)),
            lambda *qkv: formula(*qkv, mask=mask),
            *operands(),
            kernels=KERNELS,
        )
    settings = npu_calls.masking(*masking.call_args.args)
    assert (settings["next_tockens"], "inner_precise" in settings) == (0, hides_a_query)


def test_a_refilled_mask_is_read_again():
    module, inputs, mask = build(), operands(), FUTURE.to(DEVICE, copy=True)
    module(*(x.to(DEVICE) for x in inputs), mask)
    mask.data.copy_(DOCUMENTS)
    assert_close(module(*(x.to(DEVICE) for x in inputs), mask), formula(*inputs, mask=DOCUMENTS))


def test_dropout_draws_from_the_tensor_parallel_stream_and_only_in_training():
    module, inputs = build(dropout=0.5), [x.to(DEVICE) for x in operands()]
    tracker = tensor_parallel.get_cuda_rng_tracker()
    states, default = tracker.get_states(), torch.cuda.get_rng_state()
    with Calls() as calls:
        first, second = module(*inputs, None), module(*inputs, None)
    assert calls.npu == ({"npu_fusion_attention"} if ON_NPU else set())
    assert not torch.equal(first, second)
    assert torch.equal(torch.cuda.get_rng_state(), default)
    tracker.set_states(states)
    assert torch.equal(module(*inputs, None), first)
    check(module.eval(), None, FUTURE)
