"""One sparse layer equals a loop over its tokens, however its experts are spread."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_npu.errors import CheckpointError
from megatron_npu.layers.gathers import Gather
from megatron_npu.ops.grouped_matmul import as_stack
from tests.core.transformer.moe.layers import (
    DISPATCHERS,
    GROUPED,
    make_layer,
    results_and_expected,
    sparse,
)
from tests.harness import workload
from tests.skips import release_in
from tests.support import ON_NPU, Calls, assert_close

ASYNC = {"moe_permutation_async_comm": True}
EP2 = {"expert_model_parallel_size": 2}
SP = {"sequence_parallel": True}


def check(job, lopsided=False):
    """Return the kernels that ran."""
    with workload.layout(job), Calls() as calls:
        pairs = results_and_expected(job, lopsided)
    for actual, expected in pairs:
        assert_close(actual, expected, getattr(torch, job.dtype))
    return calls.npu


@pytest.mark.parametrize("dispatcher", DISPATCHERS)
@pytest.mark.parametrize(
    ("job", "config"),
    [
        (sparse(), GROUPED),
        (sparse(topk=4), GROUPED | {"optimization_level": 0}),
        (sparse(experts=256, topk=8), GROUPED),
        (sparse(), {}),
        (sparse().but(impl="local"), {}),
    ],
    ids=["grouped", "level 0", "256 experts", "sequential", "local"],
)
def test_on_one_rank(job, config, dispatcher):
    kernels = check(job.but(config=config | DISPATCHERS[dispatcher]))
    assert ("npu_grouped_matmul" in kernels) == (ON_NPU and config == GROUPED)


@pytest.mark.parametrize("dispatcher", DISPATCHERS)
def test_bf16_runs_every_kernel(dispatcher):
    config = GROUPED | DISPATCHERS[dispatcher] | {"moe_router_dtype": "fp32"}
    kernels = check(sparse().but(dtype="bfloat16", config=config | {"moe_permute_fusion": True}))
    wanted = {
        "npu_grouped_matmul",
        "npu_moe_token_permute",
        "npu_moe_token_unpermute",
        "npu_swiglu",
    }
    assert kernels >= wanted if ON_NPU else not kernels


@pytest.mark.parametrize("lopsided", [False, True], ids=["even", "a rank gets nothing"])
@pytest.mark.parametrize("dispatcher", DISPATCHERS)
@pytest.mark.parametrize(
    ("size", "job", "config"),
    [
        (2, sparse(), GROUPED | EP2),
        (2, sparse(experts=2), GROUPED | EP2),
        (2, sparse().but(dtype="bfloat16"), GROUPED | EP2 | ASYNC | {"moe_router_dtype": "fp32"}),
        (2, sparse(), EP2 | ASYNC),
        (2, sparse().but(tp=2), GROUPED | SP),
        (2, sparse().but(tp=2), GROUPED | SP | EP2 | {"expert_tensor_parallel_size": 1}),
        (4, sparse().but(tp=2), GROUPED | SP | EP2 | ASYNC),
    ],
    ids=["EP", "one each", "bf16", "sequential", "ETP", "EP over TP", "EP and ETP"],
)
def test_on_several_ranks(ranks, size, job, config, dispatcher, lopsided):
    ranks(size).call(check, job.but(config=config | DISPATCHERS[dispatcher]), lopsided)


def order_of_events(job):
    events, start, wait = [], dist.all_gather_into_tensor, Gather.wait

    def started(output, *args, **kwargs):
        events.append(f"start {output.shape[1]}")
        return start(output, *args, **kwargs)

    def waited(self):
        if self._works:
            events.append(f"wait {self.result.shape[1]}")
        return wait(self)

    def sorting(keys, *args, **kwargs):
        events.append("sort")
        return torch.argsort(keys, *args, **kwargs)

    with workload.layout(job):
        layer = make_layer(job)
        with (
            mock.patch.object(dist, "all_gather_into_tensor", started),
            mock.patch.object(Gather, "wait", waited),
            mock.patch.object(torch.Tensor, "argsort", sorting),
        ):
            layer(torch.randn(6, 2, job.hidden).cuda())
    return ", ".join(events)


def test_async_comm_sorts_while_the_tokens_are_still_on_their_way(ranks):
    # By their widths: 2 choices for the keys and the weights, and 64 for the tokens.
    job = sparse().but(config=GROUPED | EP2 | DISPATCHERS["allgather"])
    assert ranks(2).call(order_of_events, job.but(config=job.config | ASYNC)) == (
        "start 2, start 64, start 2, wait 2, sort, wait 64, wait 2"
    )
    assert ranks(2).call(order_of_events, job) == (
        "start 2, wait 2, start 64, wait 64, start 2, wait 2, sort"
    )


@pytest.mark.smoke
def test_grouped_experts_have_tes_names_order_and_attributes(model_parallel):
    job = sparse(experts=2).but(config=GROUPED)
    if release_in(since="0.15"):
        job = job.but(config=GROUPED | {"add_bias_linear": True})
    experts = make_layer(job).experts
    kinds = ("weight", "bias") if release_in(since="0.15") else ("weight",)
    names = [f"{kind}{index}" for index in range(2) for kind in kinds]
    assert list(experts.linear_fc1.state_dict()) == [*names, "_extra_state"]
    assert type(experts).__name__ == "TEGroupedMLP"
    first, second = experts.linear_fc1, experts.linear_fc2
    assert (first.num_gemms, first.in_features, first.out_features) == (2, 64, 64)
    assert (first.weight1.partition_dim, second.weight1.partition_dim) == (0, 1)
    assert first.weight1.tensor_model_parallel


def test_a_list_of_counts_takes_the_experts_in_their_own_order(model_parallel):
    linear = make_layer(sparse().but(config=GROUPED)).experts.linear_fc1
    x = torch.randn(5, 64).cuda()
    output, _ = linear(x, [2, 0, 0, 3])
    assert_close(output, torch.cat([x[:2] @ linear.weight0.t(), x[2:] @ linear.weight3.t()]))


@pytest.mark.parametrize("distributed", [False, True])
def test_weights_and_their_gradients_each_lie_in_one_block(model_parallel, distributed):
    job = sparse().but(dtype="bfloat16", distributed_optimizer=distributed, config=GROUPED)
    linear = workload.Trainer(job).models[0].decoder.layers[0].mlp.experts.linear_fc2
    weights = list(linear.parameters())[::-1]
    assert as_stack(weights).shape == as_stack([w.main_grad for w in weights]).shape == (4, 64, 32)


def test_converted_weights_keep_their_values_and_their_block(model_parallel):
    linear = make_layer(sparse().but(config=GROUPED)).experts.linear_fc2
    expected = torch.stack(list(linear.parameters())[::-1]).half()
    assert torch.equal(as_stack(list(linear.half().parameters())[::-1]), expected)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_torch_format_file_of_other_experts_is_refused(model_parallel, grouped):
    saved, ours = (
        make_layer(sparse().but(config={"moe_grouped_gemm": g})) for g in (grouped, not grouped)
    )
    with pytest.raises(CheckpointError, match="pass --moe" if grouped else "turn --moe"):
        ours.load_state_dict(saved.state_dict(), strict=False)
    fewer = make_layer(sparse(experts=2).but(config={"moe_grouped_gemm": not grouped})).state_dict()
    with pytest.raises(CheckpointError, match="2 experts per rank, not 4"):
        ours.load_state_dict({k: v for k, v in fewer.items() if "router" not in k}, strict=False)


@pytest.mark.releases(since="0.16", reason="has the field")
def test_experts_in_a_latent_space(model_parallel):
    job = sparse(moe_latent_size=16).but(config=GROUPED | DISPATCHERS["alltoall"])
    layer, x = make_layer(job), torch.randn(12, 1, job.hidden).cuda()
    layer(x)[0].square().sum().backward()
    weights = dict(layer.named_parameters())
    exact = {name: w.detach().cpu().double().requires_grad_() for name, w in weights.items()}
    total = 0
    for token in x[:, 0].cpu().double():
        logits, experts = (exact["router.weight"] @ token).topk(2)
        latent, output = exact["fc1_latent_proj.weight"] @ token, 0
        for p, expert in zip(logits.softmax(0), experts.tolist(), strict=True):
            gate, up = (exact[f"experts.linear_fc1.weight{expert}"] @ latent).chunk(2)
            hidden = torch.nn.functional.silu(gate) * up
            output = output + p * (exact[f"experts.linear_fc2.weight{expert}"] @ hidden)
        total = total + (exact["fc2_latent_proj.weight"] @ output).square().sum()
    total.backward()
    for name, weight in weights.items():
        assert_close(weight.grad, exact[name].grad, torch.float32)
