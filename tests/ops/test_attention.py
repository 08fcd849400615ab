from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_npu.ops.attention import CAUSAL, FULL, Spec, attention, npu_calls
from megatron_npu.ops.attention.blockwise import BLOCK
from tests.ops.oracle import KERNELS, SCALE, SECOND_VERSION, formula, operands, outside, packed_mask
from tests.support import (
    DEVICE,
    FLOATS,
    ON_NPU,
    Calls,
    assert_close,
    check_against_fp64,
    fresh_trials,
)

pytestmark = pytest.mark.each_backend
SLOPES = (0.5, 0.25, 0.1, 0.01)
REACHES = st.none() | st.integers(0, 9)
WINDOWS = st.sampled_from([FULL, CAUSAL]) | st.tuples(REACHES, REACHES)


def check(inputs, causal=False, mask=None, kernels=None, window=FULL, **settings):
    window = CAUSAL if causal else window
    spec = Spec(SCALE, window, None if mask is None else mask.to(DEVICE), **settings)
    lengths = spec.query_lengths or [len(inputs[0])], spec.key_lengths or [len(inputs[1])]
    hidden = packed_mask(window, *lengths) | (False if mask is None else mask)
    if kernels is None:  # only the second version makes ALiBi's bias itself
        is_made = spec.slopes and lengths[0] == lengths[1] and window[1] == 0
        kernels = SECOND_VERSION if is_made else KERNELS
    check_against_fp64(
        lambda *qkv: attention(*qkv, spec).flatten(2),
        lambda *qkv: formula(*qkv, mask=hidden, slopes=spec.slopes),
        *inputs,
        kernels=kernels if spec.fused else (),
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("causal", [False, True])
def test_attention(causal, groups, dtype):
    check(operands(groups=groups, dtype=dtype), causal)


@pytest.mark.parametrize("fused", [True, False])
@given(data=st.data(), window=WINDOWS, alibi=st.booleans(), masked=st.booleans())
def test_any_lengths_heads_window_mask_and_bias(fused, data, window, alibi, masked):
    queries, keys, groups, per_group = (data.draw(st.integers(1, n)) for n in (21, 21, 2, 2))
    heads, value_width = groups * per_group, data.draw(st.sampled_from([8, 16]))
    shape = [data.draw(st.sampled_from([1, n])) for n in (2, heads, queries, keys)]
    check(
        operands(queries, keys, 2, heads, groups, value_width=value_width),
        mask=torch.rand(shape) < 0.3 if masked else None,
        window=window,
        slopes=SLOPES[:heads] if alibi else (),
        fused=fused,
    )


@pytest.mark.parametrize("fused", [True, False])
@given(
    sizes=st.lists(st.tuples(st.integers(1, 9), st.integers(0, 3)), min_size=2, max_size=5),
    window=WINDOWS,
    value_width=st.sampled_from([8, 16]),
)
def test_packed_sequences(fused, sizes, window, value_width):
    queries, keys = tuple(n for n, _ in sizes), tuple(n + more for n, more in sizes)
    inputs = operands(sum(queries), sum(keys), 1, value_width=value_width)
    check(inputs, window=window, query_lengths=queries, key_lengths=keys, fused=fused)


LONG = {
    "causal": {"window": CAUSAL},
    "window": {"window": (300, 0)},
    "alibi": {"window": CAUSAL, "slopes": (0.01,)},
    "packed": {"window": CAUSAL, "query_lengths": (1, 2050), "key_lengths": (1, 2050)},
}


@pytest.mark.newest
@pytest.mark.parametrize("name", LONG)
def test_more_positions_than_the_kernels_triangle_has(name):
    check(operands(2051, 2051, 1, 1, 1, value_width=8), **LONG[name])


@pytest.mark.newest
def test_an_older_cann_gets_a_stored_bias_and_padded_values():
    with fresh_trials(may_pass=False):
        check(operands(1100, 1100, 1, 1, 1, value_width=8), kernels=KERNELS, **LONG["alibi"])


def test_packed_alibi():
    check(operands(7, 7, 1), True, query_lengths=(3, 4), key_lengths=(3, 4), slopes=SLOPES)


@pytest.mark.npu
def test_narrow_values_are_not_padded():
    with Calls() as calls:
        check(operands(value_width=8), causal=True)
    assert not calls.counts["aten::constant_pad_nd"]


@pytest.mark.parametrize("is_new", [True, False], ids=["newer kernels", "older ones"])
@pytest.mark.parametrize("lengths", [(12,), (5, 7)], ids=["batch", "packed"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sinks(dtype, lengths, is_new):
    spec = Spec(SCALE, (4, 0)).packed(lengths, lengths)
    hidden = packed_mask(spec.window, lengths, lengths)
    with fresh_trials(is_new):
        check_against_fp64(
            lambda q, k, v, sinks: attention(q, k, v, replace(spec, sinks=sinks)).flatten(2),
            lambda q, k, v, sinks: formula(q, k, v, mask=hidden, sinks=sinks),
            *operands(batch=3 - len(lengths), value_width=8, dtype=dtype),
            torch.tensor([-2, 0, 1, 4], dtype=dtype),
            kernels=SECOND_VERSION if is_new else KERNELS,
        )


def test_the_largest_scores_that_are_watched_leave_the_sinks_out():
    query, key, value = operands(groups=4)
    sinks, seen = torch.tensor([-2.0, 0, 1, 40]), []
    spec = Spec(SCALE, FULL, sinks=sinks.to(DEVICE), watch=seen.append)
    output = attention(*(x.to(DEVICE) for x in (query, key, value)), spec)
    assert_close(output.flatten(2), formula(query, key, value, sinks=sinks))
    scores = torch.einsum("ibnd,jbnd->nbij", query, key) * SCALE
    assert_close(*seen, scores.flatten(1).amax(1))


@pytest.mark.npu
@pytest.mark.parametrize(
    ("window", "may_hide_all_keys", "expected"),
    [
        (CAUSAL, False, {"next": 0}),
        ((3, 0), True, {"pre": 3, "next": 0, "inner_precise": 2}),
        (FULL, False, {}),
    ],
)
def test_a_full_mask_lets_the_kernel_skip_blocks(window, may_hide_all_keys, expected):
    mask = (torch.rand(2, 1, 12, 12) < 0.3) & ~torch.eye(12, dtype=torch.bool)
    check(operands(), mask=mask, window=window, may_hide_all_keys=may_hide_all_keys)
    spec = Spec(SCALE, window, mask.to(DEVICE), may_hide_all_keys)
    settings = npu_calls.masking(operands()[0].to(DEVICE), 12, spec, ("pre", "next"))
    assert settings == {"atten_mask": settings["atten_mask"], **expected}


@pytest.mark.parametrize(
    ("lengths", "settings"),
    [
        (((3, 4), (3, 5)), {"slopes": SLOPES}),
        (((3, 4), (1, 6)), {}),
        (((3, 4), (0, 7)), {}),
    ],
    ids=["alibi", "blind queries", "no keys"],
)
def test_packed_input_past_the_kernels_limits(lengths, settings):
    inputs = operands(*map(sum, lengths), 1, heads=len(settings.get("slopes", [0])), groups=1)
    check(inputs, True, kernels=(), query_lengths=lengths[0], key_lengths=lengths[1], **settings)


@pytest.mark.newest
def test_more_sequences_than_the_kernel_takes_go_in_two_calls():
    lengths = (3,) * 49 + (1,) * 2000
    check(
        operands(2147, 2147, 1, heads=1, groups=1), True, query_lengths=lengths, key_lengths=lengths
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@given(queries=st.integers(1, 4), left=REACHES, masked=st.booleans(), narrow=st.booleans())
def test_decoding(dtype, queries, left, masked, narrow):
    inputs = operands(queries, 13, 3, value_width=8 if narrow else 16, dtype=dtype)
    padding = (torch.arange(13) < torch.tensor([[0], [5], [13]]))[:, None, None]
    spec = Spec(SCALE, (left, 0), padding.to(DEVICE) if masked else None, decoding=True)
    with Calls() as calls:
        actual = attention(*(x.to(DEVICE) for x in inputs), spec)
    assert calls.npu == ({"npu_fused_infer_attention_score"} if ON_NPU else set())
    hidden = outside(queries, 13, spec.window) | (padding if masked else False)
    assert_close(actual.flatten(2), formula(*(x.double() for x in inputs), mask=hidden), dtype)


def test_decoding_takes_the_training_kernel_when_a_gradient_is_wanted():
    check(operands(1, 13, dtype=torch.bfloat16), causal=True, decoding=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 1, 12, 12), (2, 1, 12, 12), (2, 4, 12, 12), (1, 4, 12, 12), (2, 1, 1, 12)]
)
def test_masks(shape, causal):
    check(operands(), causal, torch.rand(shape) < 0.4)


@pytest.mark.parametrize("value_width", [16, 8])
def test_a_query_that_sees_no_key_gives_zeros(value_width):
    mask = torch.zeros(2, 1, 12, 12, dtype=torch.bool)
    mask[0, :, 3] = True
    check(operands(value_width=value_width), mask=mask)


@pytest.mark.parametrize("limit", [{"heads": 258}, {"value_width": 24}])
def test_shapes_past_the_kernels_limits(limit):
    check(operands(4, 4, **limit), causal=True, kernels=())


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_blocks_of_queries_join_up(causal, masked):
    inputs = operands(2 * BLOCK + 7, 2 * BLOCK + 20, batch=1)
    mask = torch.rand(1, 1, 1, 2 * BLOCK + 20) < 0.2 if masked else None
    check(inputs, mask=mask, window=(BLOCK + 9, 0) if causal else FULL, fused=False)


@pytest.mark.parametrize("length", [64, BLOCK + 44])
def test_dropout_drops_its_share_and_backward_drops_the_same(length):
    # With the identity for values, the output is the matrix of attention weights.
    query, key = (torch.randn(length, 1, 1, length, device=DEVICE) / length**0.25 for _ in range(2))
    value = torch.eye(length, device=DEVICE).view(length, 1, 1, length)
    inputs = [x.requires_grad_() for x in (query, key, value)]
    with Calls() as calls:
        dropped = attention(*inputs, Spec(SCALE, CAUSAL, dropout=0.25)).flatten(2)
        upstream = torch.randn_like(dropped)
        grads = torch.autograd.grad(dropped, inputs, upstream)
    assert calls.npu == (set(KERNELS) if ON_NPU else set())

    kept = dropped.detach().cpu()[:, 0] != 0
    assert kept.sum() / (length * (length + 1) / 2) == pytest.approx(0.75, abs=0.04)
    q, k, v = exact = [x.detach().cpu().double().requires_grad_() for x in inputs]
    expected = ((formula(q, k, v.detach(), causal=True)[:, 0] * kept / 0.75) @ v[:, 0, 0])[:, None]
    assert_close(dropped, expected)
    for grad, wanted in zip(
        grads, torch.autograd.grad(expected, exact, upstream.cpu().double()), strict=True
    ):
        assert_close(grad, wanted)


@pytest.mark.newest
@pytest.mark.parametrize(
    ("dropout", "settings"),
    [(0.0, LONG["causal"]), (0.1, LONG["causal"]), (0.0, LONG["window"])],
    ids=["plain", "dropout", "window"],
)
def test_causal_attention_holds_no_square_tensor_and_repeats_no_key(dropout, settings):
    length = 2560
    inputs = [x.to(DEVICE).requires_grad_() for x in operands(length, length, 1, 2, 1)]
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.numel()) or x, lambda x: x
    )
    with Calls() as calls, hooks:
        attention(*inputs, Spec(SCALE, dropout=dropout, **settings)).sum().backward()
    assert max(calls.largest, sum(saved)) < length * length
    assert not [name for name in calls.counts if "repeat" in name]
