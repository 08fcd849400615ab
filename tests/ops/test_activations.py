import pytest
import torch

from megatron_npu.ops.gelu import exact_gelu, geglu
from megatron_npu.ops.swiglu import swiglu
from tests.support import DEVICE, FLOATS, check_against_fp64

pytestmark = pytest.mark.each_backend
SWIGLU = ("npu_swiglu", "npu_swiglu_backward")


def swiglu_formula(x):
    gate, up = x.chunk(2, -1)
    return gate / (1 + torch.exp(-gate)) * up


def gelu_formula(x):
    return x * (1 + torch.erf(x / 2**0.5)) / 2


@pytest.mark.parametrize("dtype", FLOATS)
def test_swiglu(dtype):
    check_against_fp64(swiglu, swiglu_formula, torch.randn(6, 3, 40).to(dtype), kernels=SWIGLU)


def test_swiglu_takes_strided_input_and_gradients():
    def transposed(function):
        return lambda x: function(x.transpose(0, 1)).transpose(0, 1)

    check_against_fp64(
        transposed(swiglu), transposed(swiglu_formula), torch.randn(6, 3, 8), kernels=SWIGLU
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_swiglu_with_a_bias_and_the_routers_weights(dtype):
    check_against_fp64(
        swiglu,
        lambda x, bias, weights: swiglu_formula(x + bias) * weights,
        *(torch.randn(shape).to(dtype) for shape in ((18, 40), (40,), (18, 1))),
        kernels=SWIGLU,
    )


def test_a_scaled_loss_does_not_overflow_the_gradient_of_fp32_weights():
    x = torch.full((1, 8), 20, dtype=torch.float16, device=DEVICE)
    weights = torch.full((1, 1), 0.1, device=DEVICE, requires_grad=True)
    (swiglu(x, weights=weights).float() * 200).sum().backward()
    assert weights.grad.item() == 4 * 20 * 20 * 200


def test_swiglu_of_no_tokens():
    check_against_fp64(swiglu, swiglu_formula, torch.randn(0, 8))


def test_swiglu_refuses_an_odd_width():
    with pytest.raises(ValueError, match="even last dimension"):
        swiglu(torch.randn(2, 7, device=DEVICE))


@pytest.mark.parametrize("dtype", FLOATS)
def test_exact_gelu(dtype):
    x = torch.randn(6, 40).to(dtype)
    check_against_fp64(exact_gelu, gelu_formula, x, kernels=("npu_gelu", "npu_gelu_backward"))
    check_against_fp64(lambda x: exact_gelu(x, fused=False), gelu_formula, x)


@pytest.mark.parametrize("tanh", [False, True])
def test_geglu(tanh):
    def formula(x):
        a, b = x.chunk(2, -1)
        approximate = a * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (a + 0.044715 * a**3))) / 2
        return (approximate if tanh else gelu_formula(a)) * b

    kernels = ("npu_geglu", "npu_geglu_grad")
    check_against_fp64(lambda x: geglu(x, tanh=tanh), formula, torch.randn(6, 40), kernels=kernels)
