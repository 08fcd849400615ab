import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_npu.ops.layer_norm import layer_norm
from megatron_npu.ops.rms_norm import rms_norm
from tests.support import DEVICE, FLOATS, Calls, assert_close, check_against_fp64

pytestmark = pytest.mark.each_backend
KERNELS = ("npu_rms_norm", "npu_rms_norm_backward")
EPS = 1e-2  # large enough to matter


def rms_formula(x, weight):
    return weight * x / (x.square().mean(-1, keepdim=True) + EPS).sqrt()


def layer_formula(x, weight, bias):
    return rms_formula(x - x.mean(-1, keepdim=True), weight) + bias


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(2, 70), st.sampled_from(FLOATS)
)
def test_rms_norm(leading, width, dtype):
    x, weight = torch.randn(*leading, width).to(dtype), torch.randn(width).to(dtype)
    check_against_fp64(lambda *a: rms_norm(*a, EPS), rms_formula, x, weight, kernels=KERNELS)


def test_rms_norm_takes_an_fp32_weight_and_strided_input():
    x, weight = torch.randn(8, 4, 64).bfloat16(), torch.randn(32)
    check_against_fp64(
        lambda x, w: rms_norm(x[..., 32:], w, EPS),
        lambda x, w: rms_formula(x[..., 32:], w),
        x,
        weight,
        kernels=KERNELS,
    )


def test_rms_norm_does_not_overflow_in_fp16():
    x = torch.full((2, 64), 3e4, dtype=torch.float16, device=DEVICE)
    assert_close(rms_norm(x, torch.ones_like(x[0]), EPS), torch.ones(2, 64), torch.float16)


def test_unfused_rms_norm():
    check_against_fp64(
        lambda *a: rms_norm(*a, EPS, fused=False), rms_formula, torch.randn(4, 16), torch.randn(16)
    )


@pytest.mark.npu
def test_input_outside_the_limits_falls_back_with_one_notice(notices):
    for _ in range(2):
        check_against_fp64(
            lambda *a: rms_norm(*a, EPS), rms_formula, torch.randn(16), torch.randn(16)
        )
    assert [("npu_rms_norm needs 2 to 8 dimensions" in text) for text in notices()] == [True]


def test_empty_input():
    with Calls() as calls:
        result = rms_norm(torch.empty(0, 8, device=DEVICE), torch.ones(8, device=DEVICE), EPS)
    assert result.shape == (0, 8)
    assert not calls.npu


@pytest.mark.parametrize("dtype", FLOATS)
def test_layer_norm(dtype):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((5, 3, 48), (48,), (48,)))
    check_against_fp64(lambda *a: layer_norm(*a, EPS), layer_formula, x, weight, bias)
