import pytest
import torch

from megatron_npu.ops.softmax import scaled_masked_softmax
from tests.support import DEVICE, FLOATS, check_against_fp64

pytestmark = pytest.mark.each_backend
KERNELS = ("npu_scaled_masked_softmax", "npu_scaled_masked_softmax_backward")


def check(x, mask, kernels):
    def formula(x):
        return (x * 0.7 if mask is None else (x * 0.7).masked_fill(mask, -10000)).softmax(-1)

    on_device = None if mask is None else mask.to(DEVICE)
    check_against_fp64(
        lambda x: scaled_masked_softmax(x, on_device, 0.7), formula, x, kernels=kernels
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mask_shape", [None, (32, 64), (2, 1, 32, 64), (2, 1, 1, 64)])
def test_scaled_masked_softmax(mask_shape, dtype):
    mask = mask_shape and torch.rand(mask_shape) < 0.3
    check(torch.randn(2, 3, 32, 64).to(dtype), mask, KERNELS)


@pytest.mark.parametrize("shape", [(1, 2, 48, 48), (1, 1, 32, 4128), (2, 32, 32)])
def test_shapes_past_the_kernels_limits(shape):
    check(torch.randn(shape), torch.rand(shape[-2:]) < 0.3, ())
