import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_npu.ops.attention import attention
from megatron_npu.ops.blockwise_attention import BLOCK, blockwise_attention
from tests.support import DEVICE, FLOATS, ON_NPU, Calls, assert_close, check_against_fp64

KERNELS = ("npu_fusion_attention", "npu_fusion_attention_grad")
SCALE = 0.3


def formula(query, key, value, causal=False, mask=None):
    queries, keys, repeats = len(query), len(key), query.shape[2] // key.shape[2]
    key, value = key.repeat_interleave(repeats, 2), value.repeat_interleave(repeats, 2)
    weights = (torch.einsum("ibnd,jbnd->bnij", query, key) * SCALE).exp()
    if causal:
        weights = weights.tril(keys - queries)
    if mask is not None:
        weights = weights * ~mask
    weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-100)
    return torch.einsum("bnij,jbnd->ibnd", weights, value).flatten(2)


def operands(
    queries=12, keys=12, batch=2, heads=4, groups=2, width=16, value_width=16, dtype=torch.float32
):
    shapes = (
        (queries, batch, heads, width),
        (keys, batch, groups, width),
        (keys, batch, groups, value_width),
    )
    return [torch.randn(shape).to(dtype) for shape in shapes]


def check(inputs, causal=False, mask=None, kernels=KERNELS):
    on_device = None if mask is None else mask.to(DEVICE)
    check_against_fp64(
        lambda *qkv: attention(*qkv, scale=SCALE, causal=causal, mask=on_device),
        lambda *qkv: formula(*qkv, causal, mask),
        *inputs,
        kernels=kernels,
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("causal", [False, True])
def test_attention(causal, groups, dtype):
    check(operands(groups=groups, dtype=dtype), causal)


@given(st.integers(1, 20), st.integers(2, 20), st.sampled_from([8, 16]), st.booleans())
def test_unequal_lengths_and_head_sizes(queries, keys, value_width, causal):
    check(operands(queries, keys, value_width=value_width), causal)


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

    def blockwise(*qkv):
        q, k, v = (x.permute(1, 2, 0, 3) for x in qkv)
        hidden = mask.to(DEVICE) if masked else None
        return (
            blockwise_attention(q, k, v, SCALE, causal, hidden, 0.0).permute(2, 0, 1, 3).flatten(2)
        )

    check_against_fp64(blockwise, lambda *qkv: formula(*qkv, causal, mask), *inputs)


@pytest.mark.parametrize("length", [64, BLOCK + 44])
def test_dropout_drops_its_share_and_backward_drops_the_same(length):
    # With the identity for values, the output is the matrix of attention weights.
    query, key = (torch.randn(length, 1, 1, length, device=DEVICE) / length**0.25 for _ in range(2))
    value = torch.eye(length, device=DEVICE).view(length, 1, 1, length)
    inputs = [x.requires_grad_() for x in (query, key, value)]
    with Calls() as calls:
        dropped = attention(*inputs, scale=SCALE, causal=True, dropout=0.25)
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


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_causal_attention_holds_no_square_tensor_and_repeats_no_key(dropout):
    length = 2560
    inputs = [x.to(DEVICE).requires_grad_() for x in operands(length, length, 1, 2, 1)]
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.numel()) or x, lambda x: x
    )
    with Calls() as calls, hooks:
        attention(*inputs, scale=SCALE, causal=True, dropout=dropout).sum().backward()
    assert max(calls.largest, sum(saved)) < length * length
    assert not [name for name in calls.counts if "repeat" in name]
