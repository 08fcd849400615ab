"""From a checkpoint of stock Megatron's, we train as stock does."""

import pytest
import torch

from tests.harness import workload
from tests.harness.job import Job
from tests.support import LIMITS, ON_NPU, Calls, assert_trains_like

pytestmark = [pytest.mark.each_backend, pytest.mark.oldest]
FORWARD_AND_BACKWARD = {
    "llama": {
        *("npu_fusion_attention", "npu_fusion_attention_grad"),
        *("npu_rms_norm", "npu_rms_norm_backward"),
        *("npu_rotary_mul", "npu_rotary_mul_backward"),
        *("npu_swiglu", "npu_swiglu_backward"),
    },
    "gpt2": {"npu_fusion_attention", "npu_fusion_attention_grad", "npu_gelu", "npu_gelu_backward"},
}
LOSS = {
    "npu_fused_linear_online_max_sum",
    "npu_fused_cross_entropy_loss_with_max_sum",
    "npu_fused_linear_cross_entropy_loss_with_max_sum_backward",
}


@pytest.mark.parametrize(
    "dtype", [pytest.param("float32", marks=pytest.mark.smoke), "bfloat16", "float16"]
)
@pytest.mark.parametrize("impl", ["transformer_engine", "local"])
@pytest.mark.parametrize("style", ["llama", "gpt2"])
@pytest.mark.variations(
    "gpt2-transformer_engine-float16",
    "llama-local-float16",
    "gpt2-local-float16",
    "gpt2-local-bfloat16",
)
def test_losses_equal_stock_on_fused_kernels(oracle, style, impl, dtype):
    scaled = {"loss_scale": 256.0} if dtype == "float16" else {}
    job, expected = oracle(Job(style, impl, dtype, steps=5, optimizer=scaled))
    with Calls() as calls:
        history = workload.train(job)
    assert_trains_like(history, expected, dtype)
    kernels = FORWARD_AND_BACKWARD[style] | (set() if dtype == "float32" else LOSS)
    assert calls.npu == (kernels if ON_NPU else set())
    assert calls.counts["aten::_fused_adamw_"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("style", ["llama", "gpt2"])
def test_level_0_calls_no_fused_kernel_and_gives_the_same_losses(oracle, style, dtype):
    # Megatron's command line turns these on.
    switches = {"apply_rope_fusion": True, "masked_softmax_fusion": True}
    switches["bias_activation_fusion"] = style == "llama"
    job, expected = oracle(
        Job(style, dtype=dtype, steps=5, config={"optimization_level": 0, **switches})
    )
    with Calls() as calls:
        history = workload.train(job)
    assert_trains_like(history, expected, dtype)
    assert not calls.npu
    assert not [
        name for name in calls.counts if "fused_adam" in name or "scaled_dot_product" in name
    ]


def test_the_oracle_notices_a_wrong_model(oracle):
    job, expected = oracle(Job(steps=5, config={"rotary_interleaved": True}))
    assert workload.train(job)["loss"] != pytest.approx(
        expected["loss"], abs=LIMITS["float32"], rel=0
    )


def test_the_oracle_never_imports_us(stock, oracle):
    oracle(Job())
    assert not stock.call("builtins:eval", "'megatron_npu' in __import__('sys').modules", {})


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize("impl", ["transformer_engine", "local"])
def test_later_tokens_do_not_change_earlier_logits(model_parallel, impl, level):
    model = workload.make_model(Job(impl=impl, config={"optimization_level": level}))
    tokens = torch.randint(256, (2, 32))
    changed = torch.cat([tokens[:, :20], (tokens[:, 20:] + 1) % 256], dim=1)
    with Calls() as calls:
        before, after = (model(x.cuda(), None, None).cpu() for x in (tokens, changed))
    assert ("npu_fusion_attention" in calls.npu) == (ON_NPU and level > 0)
    assert torch.equal(before[:, :20], after[:, :20])
    assert not torch.allclose(before[:, 20:], after[:, 20:], atol=1e-2)
