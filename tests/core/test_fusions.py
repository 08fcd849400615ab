import pkgutil

import pytest
import torch
import torch.nn.functional as F
from megatron.core.fusions import fused_bias_gelu, fused_bias_swiglu, fused_softmax
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import attention_mask_func

from tests.harness import workload
from tests.harness.job import Job
from tests.ops.test_activations import SWIGLU, swiglu_formula
from tests.ops.test_softmax import KERNELS as SOFTMAX
from tests.skips import release_in
from tests.support import DEVICE, ON_NPU, Calls, assert_close, check_against_fp64


def fused_layer_norm():
    package = "ops.norm" if release_in(since="0.21") else "fusions"
    return pkgutil.resolve_name(f"megatron.core.{package}.fused_layer_norm")


@pytest.mark.parametrize("persistent", [False, True])
def test_fused_layer_norm_computes_without_apex(persistent):
    config = workload.make_config(
        Job("gpt2", hidden=1024, config={"persist_layer_norm": persistent})
    )
    layer = fused_layer_norm().FusedLayerNorm(config, 1024, eps=1e-2).to(DEVICE)
    assert layer.persist_layer_norm == persistent

    def formula(x, weight, bias):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.square().mean(-1, keepdim=True) + 1e-2).sqrt() * weight + bias

    check_against_fp64(
        lambda x, w, b: torch.func.functional_call(layer, {"weight": w, "bias": b}, x),
        formula,
        *(torch.randn(shape) for shape in ((3, 2, 1024), (1024,), (1024,))),
    )


def test_the_three_softmax_functions():
    x, mask = torch.randn(2, 2, 32, 32).bfloat16(), torch.rand(2, 1, 32, 32) < 0.3
    future = torch.ones(32, 32, dtype=torch.bool).triu(1)

    def formula(hidden):
        return lambda x: (x * 0.5).masked_fill(hidden, -10000).softmax(-1)

    for function, hidden, inputs in [
        (lambda x: fused_softmax.ScaledSoftmax.apply(x, 0.5), mask & False, x),
        (lambda x: fused_softmax.ScaledMaskedSoftmax.apply(x, mask.to(DEVICE), 0.5), mask, x),
        (lambda x: fused_softmax.ScaledUpperTriangMaskedSoftmax.apply(x, 0.5), future, x[0]),
    ]:
        check_against_fp64(function, formula(hidden), inputs, kernels=SOFTMAX)


def softmax_module(mask_type=AttnMaskType.causal, half=True, fusion=True, scale=2.0):
    return fused_softmax.FusedScaleMaskSoftmax(
        False, half, mask_type, fusion, attention_mask_func, True, scale
    )


@pytest.mark.parametrize(
    ("sq", "sk", "available"),
    [
        (32, 32, True),
        (64, 4096, True),
        (16, 32, False),
        (48, 64, False),
        (64, 48, False),
        (32, 4128, False),
    ],
)
def test_the_limits_of_the_softmax_kernel(sq, sk, available):
    assert softmax_module().is_kernel_available(None, 1, 1, sq, sk) is available
    assert not softmax_module(half=False).is_kernel_available(None, 1, 1, sq, sk)
    assert not softmax_module(fusion=False).is_kernel_available(None, 1, 1, sq, sk)


@pytest.mark.parametrize("scale", [None, 2.0])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("mask_type", [AttnMaskType.causal, AttnMaskType.padding])
def test_fused_softmax_equals_megatrons_unfused_one(mask_type, masked, scale):
    module = softmax_module(mask_type, scale=scale)
    x = torch.randn(2, 2, 64, 64, device=DEVICE).bfloat16()
    mask = torch.rand(2, 1, 64, 64, device=DEVICE) < 0.3 if masked else None
    with Calls() as calls:
        fused = module(x, mask)
    assert calls.npu == ({"npu_scaled_masked_softmax"} if ON_NPU else set())
    assert_close(fused, module.forward_torch_softmax(x.clone(), mask), torch.bfloat16)


def test_fused_causal_softmax_needs_square_scores():
    with pytest.raises(ValueError, match="square"):
        softmax_module()(torch.randn(1, 1, 32, 64, device=DEVICE).bfloat16(), None)


def test_bias_swiglu():
    x, bias = torch.randn(4, 2, 16), torch.randn(16)
    check_against_fp64(
        fused_bias_swiglu.bias_swiglu_impl,
        lambda x, b: swiglu_formula(x + b),
        x,
        bias,
        kernels=SWIGLU,
    )


def test_weighted_swiglu():
    check_against_fp64(
        lambda x, weights: fused_bias_swiglu.weighted_bias_swiglu_impl(x, None, weights),
        lambda x, weights: swiglu_formula(x) * weights,
        torch.randn(8, 16).bfloat16(),
        torch.rand(8, 1),
        kernels=SWIGLU,
    )


@pytest.mark.releases(since="0.20", reason="clamping came with 0.20")
def test_a_clamped_swiglu_stays_megatrons(notices):
    x = 4 * torch.randn(4, 16)
    result = fused_bias_swiglu.bias_swiglu_impl(x.to(DEVICE), None, False, False, 1.0)
    assert_close(result, F.silu(x[:, :8].clamp(max=1)) * x[:, 8:].clamp(-1, 1))
    assert "clamp" in notices()[0]


def test_bias_gelu_is_megatrons_formula_in_one_operator():
    x, bias = torch.randn(4, 2, 16), torch.randn(16)
    with Calls() as calls:
        check_against_fp64(
            fused_bias_gelu.bias_gelu_impl, lambda x, b: fused_bias_gelu.bias_gelu(b, x), x, bias
        )
    assert calls.counts["aten::gelu"] == 1
