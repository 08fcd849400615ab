"""Products fused with their collectives equal Megatron's own sequence-parallel layers."""

from unittest import mock

import pytest
import torch
from megatron.core.transformer.module import MegatronModule

from tests.harness import workload
from tests.harness.job import Job
from tests.support import ON_NPU, Calls, assert_close, assert_trains_like

KERNELS = ("npu::npu_all_gather_base_mm", "npu::npu_mm_reduce_scatter_base")
SP = {"sequence_parallel": True}
WIDE = Job(
    dtype="bfloat16",
    hidden=512,
    ffn=512,
    tp=2,
    layers=1,
    init_std=0.03,
    steps=2,
    global_batch=2,
    length=16,
)


def gradients(job):
    """Each parameter's gradient, and how often each kernel ran."""
    with workload.layout(job), Calls() as calls:
        trainer = workload.Trainer(job.but(optimizer={"clip_grad": 0.0}))
        trainer.step(0)
        grads = {
            name: p.main_grad.cpu()
            for name, p in trainer.models[0].named_parameters()
            if p.requires_grad
        }
    return grads, [calls.counts[name] for name in KERNELS]


def compare(job, config, switch="use_mc2"):
    expected, unfused_calls = gradients(job.but(config=SP | config))
    actual, calls = gradients(job.but(config=SP | config | {switch: True}))
    for name in expected:
        assert_close(actual[name], expected[name], getattr(torch, job.dtype))
    assert unfused_calls == [0, 0]
    return calls


@pytest.mark.parametrize(
    ("job", "config"),
    [
        (WIDE, {}),
        (WIDE.but(style="gpt2", impl="local"), {"gradient_accumulation_fusion": True}),
        (WIDE.but(frozen="linear_"), {"gradient_accumulation_fusion": True}),
    ],
    ids=["llama", "gpt2", "frozen"],
)
def test_gradients_equal_the_unfused_layers_and_both_kernels_run(ranks, job, config):
    # Each of a layer's four products takes one kernel forward and the other backward, except that
    # a trained column's backward hides its collectives behind its two GEMMs.
    expected = [4, 4] if job.frozen else [4, 2]
    assert ranks(2).call(compare, job, config) == (expected if ON_NPU else [0, 0])


def test_training_equals_the_unfused_path(ranks):
    expected = ranks(2).call(workload.train, WIDE.but(config=SP))
    history = ranks(2).call(workload.train, WIDE.but(config=SP | {"use_mc2": True}))
    assert_trains_like(history, expected, "bfloat16")


def test_outside_the_kernels_limits_it_equals_stock(oracle, ranks):
    job, expected = oracle(
        Job(
            "gpt2",
            layers=4,
            tp=2,
            config=SP | {"use_mc2": True, "gradient_accumulation_fusion": True},
        )
    )
    assert_trains_like(ranks(2).call(workload.train, job), expected)


def compare_on(device, job):
    with mock.patch.object(torch.cuda, "get_device_name", lambda *args: device):
        return compare(job, {}, "tp_comm_overlap")


@pytest.mark.npu
def test_megatrons_switch_turns_it_on_except_on_atlas_a3(ranks):
    assert ranks(2).call(compare_on, "Ascend910B2", WIDE) == [4, 2]
    assert ranks(2).call(compare_on, "Ascend910_9392", WIDE) == [0, 0]


def test_an_moe_model_fuses_its_dense_layers_only_if_asked_by_name(ranks):
    job = WIDE.but(layers=2, impl="local")
    moe = {
        "num_moe_experts": 2,
        "moe_layer_freq": [0, 1],
        "moe_router_topk": 2,
        "moe_grouped_gemm": False,
        "moe_token_dispatcher_type": "allgather",
    }
    # Two attentions and one MLP.
    assert ranks(2).call(compare, job, moe) == ([6, 3] if ON_NPU else [0, 0])
    assert ranks(2).call(compare, job, moe, "tp_comm_overlap") == [0, 0]


@pytest.mark.parametrize("config", [{}, SP | {"optimization_level": 1}], ids=str)
def test_it_is_ignored_with_a_notice_where_it_cannot_apply(notices, config):
    MegatronModule(workload.make_config(Job(tp=2, config=config | {"use_mc2": True})))
    assert "use_mc2 is ignored" in notices()[0]
