"""Sparse models train as stock's sequential experts do on one rank, from stock's checkpoint."""

from unittest import mock

import pytest
import torch

from megatron_npu.errors import CheckpointError
from tests.core.test_dist_checkpointing import BY_NAME, BY_POSITION, resume, save_half_way
from tests.core.transformer.moe.layers import DISPATCHERS, GROUPED, sparse
from tests.harness import workload
from tests.skips import release_in
from tests.support import ON_NPU, Calls, assert_trains_like

FUSED = GROUPED | {"gradient_accumulation_fusion": True}
EP2 = {"expert_model_parallel_size": 2}
EP2_TP2 = EP2 | {"sequence_parallel": True}
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 10_000}
MIXTRAL = sparse(moe_aux_loss_coeff=0.05, moe_z_loss_coeff=0.01)
DEEPSEEK = sparse(
    experts=8,
    moe_layer_freq=[0, 1],
    moe_ffn_hidden_size=16,
    moe_shared_expert_intermediate_size=32,
    moe_router_score_function="sigmoid",
    moe_router_enable_expert_bias=True,
    moe_router_bias_update_rate=0.05,
    moe_router_num_groups=4,
    moe_router_group_topk=2,
    moe_router_topk_scaling_factor=2.5,
    moe_router_load_balancing_type="seq_aux_loss",
    moe_aux_loss_coeff=0.05,
)
# Learned positions and one sequence, so that no two tokens tie for an expert's last place.
DROPPING = sparse(moe_expert_capacity_factor=0.8, moe_aux_loss_coeff=0.05, add_bias_linear=False)
DROPPING = DROPPING.but(style="gpt2", micro_batch=1, global_batch=2)
PADDING = DROPPING.but(moe=DROPPING.moe | {"moe_pad_expert_input_to_capacity": True})
MODELS = {"DeepSeek": DEEPSEEK, "Mixtral": MIXTRAL, "dropping": DROPPING, "padding": PADDING}


@pytest.mark.parametrize("dispatcher", DISPATCHERS)
@pytest.mark.parametrize(
    "name", [pytest.param("DeepSeek", marks=pytest.mark.smoke), *list(MODELS)[1:]]
)
def test_on_one_rank(oracle, name, dispatcher):
    job, expected = oracle(MODELS[name].but(config=FUSED | DISPATCHERS[dispatcher]))
    with Calls() as calls:
        assert_trains_like(workload.train(job), expected)
    assert ("npu_grouped_matmul" in calls.npu) == ON_NPU


@pytest.mark.parametrize("dispatcher", DISPATCHERS)
@pytest.mark.parametrize("name", MODELS)
def test_with_expert_parallelism(oracle, ranks, name, dispatcher):
    job, expected = oracle(MODELS[name].but(config=FUSED | EP2 | DISPATCHERS[dispatcher]))
    if name == "DeepSeek":
        job = job.but(distributed_optimizer=True, ddp=OVERLAP)
    assert_trains_like(ranks(2).call(workload.train, job), expected)


@pytest.mark.parametrize("dispatcher", DISPATCHERS)
def test_with_expert_tensor_and_sequence_parallelism(oracle, ranks, dispatcher):
    config = FUSED | EP2_TP2 | DISPATCHERS[dispatcher] | {"moe_permutation_async_comm": True}
    job, expected = oracle(MIXTRAL.but(tp=2, config=config))
    assert_trains_like(ranks(4).call(workload.train, job), expected)


A2A = DISPATCHERS["alltoall"]
WHOLE_EXPERTS = {"sequence_parallel": True, "expert_tensor_parallel_size": 1}
RECOMPUTE = {"recompute_granularity": "selective", "recompute_modules": ["moe", "moe_act"]}
ON_TWO_RANKS = {
    "experts over the tensor ranks": DEEPSEEK.but(tp=2, config=FUSED | A2A | EP2 | WHOLE_EXPERTS),
    "recomputed": MIXTRAL.but(config=GROUPED | A2A | EP2 | RECOMPUTE),
    "sequential": MIXTRAL.but(config=A2A | EP2),
    "sequential, whole on tensor ranks": MIXTRAL.but(tp=2, config=A2A | WHOLE_EXPERTS),
    "sequential, alone in shards": MIXTRAL.but(config={"expert_tensor_parallel_size": 2}),
    "pipeline": MIXTRAL.but(pp=2, config=FUSED | A2A),
    "frozen experts": MIXTRAL.but(frozen="linear_fc2", config=FUSED | A2A | EP2),
}


@pytest.mark.parametrize("name", ON_TWO_RANKS)
def test_further_layouts(oracle, ranks, name):
    job, expected = oracle(ON_TWO_RANKS[name])
    assert_trains_like(ranks(2).call(workload.train, job), expected)


@pytest.mark.releases(before="0.13", reason="only 0.12 has this dispatcher")
@pytest.mark.parametrize(
    "job", [MIXTRAL.but(config=EP2), PADDING.but(tp=2, config={"sequence_parallel": True})]
)
def test_alltoall_seq(oracle, ranks, job):
    config = job.config | FUSED | {"moe_token_dispatcher_type": "alltoall_seq"}
    job, expected = oracle(job.but(config=config))
    assert_trains_like(ranks(2).call(workload.train, job), expected)


@pytest.mark.releases(since="0.15", reason="experts have biases from 0.15")
def test_grouped_experts_with_biases_equal_sequential_ones(ranks, tmp_path):
    # Stock's own fail in autograd without Transformer Engine.
    job = sparse().but(style="gpt2", lr=1e-2)
    workload.train(job.but(save=str(tmp_path)))
    job = job.but(load=str(tmp_path), distributed_optimizer=True)
    expected = workload.train(job)
    assert_trains_like(workload.train(job.but(config=FUSED | A2A)), expected)
    spread = job.but(tp=2, config=FUSED | A2A | EP2 | WHOLE_EXPERTS)
    assert_trains_like(ranks(2).call(workload.train, spread), expected)


def test_gelu_is_exact(oracle):
    job, expected = oracle(sparse(add_bias_linear=False).but(style="gpt2", config=FUSED | A2A))
    with Calls() as calls:
        assert_trains_like(workload.train(job), expected)
    assert ("npu_gelu" in calls.npu, bool(calls.counts["aten::gelu"])) == (ON_NPU, not ON_NPU)


@pytest.mark.parametrize("impl", ["transformer_engine", "local"])
def test_bf16(oracle, impl):
    config = FUSED | A2A | {"moe_router_dtype": "fp32"}
    job, expected = oracle(sparse(topk=4).but(impl=impl, dtype="bfloat16", config=config))
    with Calls() as calls:
        assert_trains_like(
            workload.train(job.but(distributed_optimizer=True)), expected, "bfloat16"
        )
    is_grouped = impl != "local" or release_in(before="0.17")  # later, local means sequential
    assert ("npu_grouped_matmul" in calls.npu) == (ON_NPU and is_grouped)


# Every token goes to every expert here. The next test has the router choose.
BF16 = MIXTRAL.but(dtype="bfloat16", moe=MIXTRAL.moe | {"moe_router_topk": 4})


@pytest.mark.parametrize(
    ("saved", "resumed"), [(EP2, {}), ({}, EP2), (EP2, EP2)], ids=["2 to 1", "1 to 2", "2 to 2"]
)
@pytest.mark.parametrize(
    "job",
    [DEEPSEEK, DEEPSEEK.but(distributed_optimizer=True), BF16],
    ids=["plain", "distributed", "bf16"],
)
@pytest.mark.variations(
    "bf16-2 to 2", "distributed-2 to 2", "plain-2 to 2", "plain-1 to 2", "bf16-1 to 2"
)
def test_a_checkpoint_resumes_under_another_expert_layout(ranks, tmp_path, job, saved, resumed):
    config = FUSED | A2A | {"moe_router_dtype": "fp32"}
    before, after = (job.but(config=config | layout) for layout in (saved, resumed))
    expected, weights = ranks(2).call(save_half_way, before, str(tmp_path), BY_NAME)
    steps, final_weights = ranks(2).call(resume, after, str(tmp_path), BY_NAME, False)
    limit = 1e-5 if job.dtype == "float32" else 5e-3
    assert sum(steps, ()) == pytest.approx(sum(expected, ()), abs=limit)
    assert saved != resumed or final_weights == weights


def routed(run, arguments, imposed=None):
    """Return what `run` does, and the experts that the routers chose, call by call.

    With `imposed`, which has such choices for each rank, the tokens follow those instead.
    """
    chosen, topk = [], torch.topk

    def recording(scores, *args, **kwargs):
        experts = topk(scores, *args, **kwargs)[1].cpu().sort().values
        chosen.append(experts.tolist())
        if imposed:
            experts = torch.tensor(imposed[torch.distributed.get_rank()][len(chosen) - 1])
        return scores.gather(-1, experts.cuda()), experts.cuda()

    with mock.patch.object(torch, "topk", recording):
        return run(*arguments), chosen


@pytest.mark.parametrize(("saved", "resumed"), [(EP2, {}), ({}, EP2)], ids=["2 to 1", "1 to 2"])
def test_in_bf16_it_resumes_with_the_same_routing(ranks, tmp_path, saved, resumed):
    """Layouts round their gradients differently, so after an update a near tie may tip. One such
    token would move the loss more than a fault does, so the unbroken run's choices are imposed."""
    job = MIXTRAL.but(dtype="bfloat16", config=FUSED | A2A | {"moe_router_dtype": "fp32"})
    before, after = (job.but(config=job.config | layout) for layout in (saved, resumed))
    unbroken = ranks(2).call_all(routed, save_half_way, (before, str(tmp_path), BY_NAME))
    choices = [chosen[len(chosen) // 2 :] for _, chosen in unbroken]  # of the last two steps
    results = ranks(2).call_all(routed, resume, (after, str(tmp_path), BY_NAME, False), choices)

    (expected, _), (steps, _) = unbroken[0][0], results[0][0]
    assert sum(steps, ()) == pytest.approx(sum(expected, ()), abs=5e-3)
    for wanted, (_, chosen) in zip(choices, results, strict=True):
        assert len({tuple(pair) for call in wanted for pair in call}) == 6  # any 2 of 4 experts
        first_step, second_step = (torch.tensor(chosen) != torch.tensor(wanted)).any(-1).chunk(2)
        assert not first_step.any()
        assert second_step.float().mean() < 0.02


def refusal(job, folder):
    with pytest.raises(CheckpointError) as error:
        resume(job, folder, BY_POSITION, False)
    return str(error.value)


def test_state_by_position_is_refused_by_other_experts_and_other_layouts(ranks, tmp_path):
    job, folder = MIXTRAL.but(distributed_optimizer=True, config=A2A | EP2), str(tmp_path)
    ranks(2).call(save_half_way, job, folder, BY_POSITION)
    grouped, whole = job.but(config=A2A | EP2 | GROUPED), job.but(config=A2A)
    assert "Turn --moe-grouped-gemm off" in ranks(2).call(refusal, grouped, folder)
    assert "for another parallel layout" in ranks(2).call(refusal, whole, folder)


def test_state_by_name_moves_from_sequential_to_grouped_experts(tmp_path):
    job = MIXTRAL.but(distributed_optimizer=True)
    expected, _ = save_half_way(job, str(tmp_path), BY_NAME)
    steps, _ = resume(job.but(config=FUSED), str(tmp_path), BY_NAME)
    assert sum(steps, ()) == pytest.approx(sum(expected, ()), abs=1e-5)


def test_weights_of_tensor_and_expert_ranks_load_on_one(ranks, tmp_path):
    job = MIXTRAL.but(lr=1e-2, config=FUSED | A2A)
    spread = job.but(tp=2, config=job.config | EP2_TP2)
    ranks(4).call(workload.train, spread.but(save=str(tmp_path), steps=1))
    onward = {"load": str(tmp_path), "first_step": 1, "steps": 1}
    expected = ranks(4).call(workload.train, spread.but(**onward))
    assert_trains_like(workload.train(job.but(impl="local", config={}, **onward)), expected)
