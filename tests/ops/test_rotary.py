import pytest
import torch

from megatron_npu.ops.rotary import rotary
from tests.support import DEVICE, FLOATS, Calls, assert_close, check_against_fp64

pytestmark = pytest.mark.each_backend
KERNELS = ("npu_rotary_mul", "npu_rotary_mul_backward")


def spread(angles, interleaved):
    """One angle per pair of channels becomes one per channel, as in Megatron."""
    return angles.repeat_interleave(2, -1) if interleaved else torch.cat([angles, angles], -1)


def complex_product(x, angles, interleaved):
    width = 2 * angles.shape[-1]
    x, rest = x[..., :width], x[..., width:]
    real, imaginary = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    z = torch.complex(real, imaginary) * torch.exp(1j * angles[: len(x)].double())
    turned = torch.view_as_real(z).flatten(-2) if interleaved else torch.cat([z.real, z.imag], -1)
    return torch.cat([turned, rest], -1)


def check(x, angles, interleaved, kernels):
    on_device = spread(angles, interleaved).to(DEVICE)
    check_against_fp64(
        lambda x: rotary(x, on_device, interleaved=interleaved),
        lambda x: complex_product(x, angles, interleaved),
        x,
        kernels=kernels,
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs", [8, 3], ids=["whole", "partial"])
def test_rotary(pairs, interleaved, dtype):
    check(
        torch.randn(10, 2, 3, 16).to(dtype), 5 * torch.randn(12, 1, 1, pairs), interleaved, KERNELS
    )


def test_angles_per_sample():
    x, angles = torch.randn(10, 2, 3, 8), torch.randn(10, 2, 1, 4)
    check(x, angles, False, KERNELS)
    check(x, angles, True, ())


@pytest.mark.parametrize(
    ("shape", "interleaved"),
    [((2, 1000, 1, 4), False), ((2, 40, 25, 4), True), ((2, 1, 1, 896), False)],
)
def test_shapes_past_the_kernels_limits(shape, interleaved):
    check(torch.randn(shape), torch.randn(2, 1, 1, shape[-1] // 2), interleaved, ())


@pytest.mark.parametrize("interleaved", [False, True])
def test_learned_angles_get_gradients(interleaved):
    check_against_fp64(
        lambda x, angles: rotary(x, spread(angles, interleaved), interleaved=interleaved),
        lambda x, angles: complex_product(x, angles, interleaved),
        torch.randn(5, 2, 3, 8),
        torch.randn(5, 1, 1, 4),
    )


def test_cosines_are_computed_once_until_the_angles_change():
    x, angles = torch.randn(5, 1, 2, 8, device=DEVICE), torch.randn(5, 1, 1, 8, device=DEVICE)
    with Calls() as calls:
        rotary(x, angles), rotary(x + 1, angles)
    assert calls.counts["aten::cos"] == 1
    assert_close(rotary(x, angles.zero_()), x)


def test_training_works_after_inference_mode():
    x, angles = torch.randn(5, 1, 2, 8, device=DEVICE), torch.zeros(5, 1, 1, 8, device=DEVICE)
    with torch.inference_mode():
        rotary(x, angles)
    (grad,) = torch.autograd.grad(rotary(x.requires_grad_(), angles).sum(), x)
    assert_close(grad, torch.ones_like(x))
