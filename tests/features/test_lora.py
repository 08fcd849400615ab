"""Adapters on every kind of linear layer. The oracle is the model with their weights merged."""

import pytest
import torch

from tests.harness import workload
from tests.harness.job import Job
from tests.support import ON_NPU, Calls, assert_close, assert_trains_like

TARGETS = ["linear_qkv", "dense", "linear_fc1", "linear_fc2"]
LORA = {"lora_target_modules": TARGETS, "lora_r": 8, "lora_alpha": 12}
LORA |= {"gradient_accumulation_fusion": True}
MOE = {"num_moe_experts": 4, "moe_router_topk": 2}
GROUPED = {"moe_grouped_gemm": True, "moe_token_dispatcher_type": "alltoall"}
SP = {"sequence_parallel": True}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
MODELS = {
    "fused": Job(),
    "local": Job("gpt2", impl="local"),
    "sequential experts": Job(moe=MOE),
    "grouped experts": Job(moe=MOE, config=GROUPED),
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients_are_those_of_the_merged_weights(model_parallel, name):
    job = MODELS[name].but(layers=1)
    model, plain = workload.make_model(job.but(config=job.config | LORA)), workload.make_model(job)
    own = dict(model.named_parameters())
    adapters = {key: x for key, x in own.items() if "lora" in key}
    for adapter in adapters.values():
        adapter.data += torch.randn_like(adapter) * 0.1
    merged = {key: x for key, x in own.items() if key not in adapters}
    for key in [key for key in adapters if key.endswith("A")]:
        down, up = adapters[key], adapters[key[:-1] + "B"]
        pairs = {"weight": (down, up)}
        if down.dim() == 3:
            pairs = {f"weight{i}": pair for i, pair in enumerate(zip(down, up, strict=True))}
        for weight, (a, b) in pairs.items():
            weight = key.replace("lora_A", weight)
            merged[weight] = merged[weight] + 1.5 * b.flatten(0, -2) @ a
    inputs = (job.tokens(0)[:2, 1:].cuda(), torch.arange(32).repeat(2, 1).cuda(), None)
    with Calls() as calls:
        actual = model(*inputs)
    expected = torch.func.functional_call(plain, merged, inputs, tie_weights=False)
    assert calls.counts["npu::npu_grouped_matmul"] == 6 * (ON_NPU and "grouped" in name)
    upstream = torch.randn_like(expected)
    grads, wanted = (
        torch.autograd.grad(y, [*adapters.values()], upstream) for y in (actual, expected)
    )
    for pair in zip((actual, *grads), (expected, *wanted), strict=True):
        assert_close(*pair)


def trained(job):
    """The history, and the names of the parameters that have changed."""
    with workload.layout(job):
        trainer = workload.Trainer(job)
        before = {name: x.detach().clone() for name, x in trainer.models[0].named_parameters()}
        losses, norms = zip(*map(trainer.step, range(3)), strict=True)
        changed = {n for n, x in trainer.models[0].named_parameters() if not x.equal(before[n])}
    return {"loss": losses, "grad_norm": norms}, changed == {n for n in before if "lora" in n}


LAYOUTS = {
    "tensor": ("fused", {"tp": 2}, {}),
    "sequence, recomputed": ("fused", {"tp": 2}, SP | FULL),
    "pipeline, tied": ("local", {"pp": 2}, {}),
    "distributed optimizer": ("local", {"distributed_optimizer": True}, {}),
    "sequential experts, split": ("sequential experts", {"tp": 2}, SP),
    "grouped experts, split": ("sequential experts", {"tp": 2}, SP | GROUPED),
    "grouped experts, spread": (
        "grouped experts",
        {"tp": 2},
        SP | {"expert_model_parallel_size": 2, "expert_tensor_parallel_size": 1},
    ),
}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    runs = {}

    def run(name):
        if name not in runs:
            folder, job = str(tmp_path_factory.mktemp("lora")), MODELS[name]
            job = job.but(config=job.config | LORA, lr=1e-2, global_batch=4, steps=2)
            workload.train(job.but(save=folder))  # so that B is not zero
            runs[name] = job.but(load=folder), trained(job.but(load=folder))[0]
        return runs[name]

    return run


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.variations("sequential experts, split")
def test_adapters_reshard_and_train_as_on_one_rank_and_nothing_else_changes(ranks, alone, name):
    model, layout, config = LAYOUTS[name]
    job, expected = alone(model)
    history, only_adapters = ranks(2).call(trained, job.but(**layout, config=job.config | config))
    assert_trains_like(history, expected)
    assert only_adapters
