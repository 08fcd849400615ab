import copy

import pytest
import torch
from megatron.core.fp8_utils import quantize_param_shard
from megatron.core.optimizer import ChainedOptimizer

from megatron_npu.errors import CheckpointError, UnsupportedError
from tests.harness import workload
from tests.harness.job import Job
from tests.support import Calls


def test_quantizing_no_parameter_is_harmless_and_any_other_is_refused():
    assert quantize_param_shard([], [], [], None) is None
    weight = torch.zeros(4, dtype=torch.float8_e4m3fn)
    with pytest.raises(UnsupportedError, match="no fp8"):
        quantize_param_shard([weight], [torch.zeros(4)], [0], None)


MOE = Job(
    impl="local",
    distributed_optimizer=True,
    config={
        "num_moe_experts": 2,
        "expert_model_parallel_size": 2,
        "moe_grouped_gemm": False,
        "moe_token_dispatcher_type": "allgather",
    },
)


def count_gathers(job):
    """How often each bucket group's weights are gathered, by a step and by the two kinds."""
    with workload.layout(job):
        trainer = workload.Trainer(job)
        trainer.step(0)
        (model,) = trainer.wrapped
        assert len(model.bucket_groups) == len(model.expert_parallel_bucket_groups) == 1
        counts = []
        for action in (
            trainer.optimizer.step_with_ready_grads,
            lambda: model.start_param_sync(dense_or_moe_group="dense"),
            lambda: model.start_param_sync(dense_or_moe_group="moe"),
            model.start_param_sync,
        ):
            with Calls() as calls:
                action()
            counts.append(sum(n for name, n in calls.counts.items() if "allgather" in name))
        dense = torch.cat(
            [p.detach().flatten() for p in model.parameters() if getattr(p, "allreduce", True)]
        )
        return counts, dense.tolist()


def test_each_bucket_is_gathered_once_a_step(ranks):
    (counts, weights), (_, twins) = ranks(2).call_all(count_gathers, MOE)
    assert counts == [2, 1, 1, 2]
    assert weights == twins


@pytest.mark.parametrize("wanted", [False, True])
def test_zero_gradients_are_counted_only_if_asked(model_parallel, wanted):
    trainer = workload.Trainer(Job(optimizer={"log_num_zeros_in_grad": wanted}))
    parameters = list(trainer.models[0].parameters())
    for parameter in parameters:
        parameter.main_grad.fill_(1).view(-1)[:3] = 0
    members = getattr(trainer.optimizer, "chained_optimizers", [trainer.optimizer])
    with Calls() as calls:
        _, _, zeros = ChainedOptimizer(members).step()
    assert (zeros or 0) == (3 * len(parameters) if wanted else 0)
    assert bool(calls.counts["aten::count_nonzero"]) == wanted


@pytest.fixture
def distributed_optimizer(model_parallel):
    trainer = workload.Trainer(Job(distributed_optimizer=True))
    trainer.step(0)
    return getattr(trainer.optimizer, "chained_optimizers", [trainer.optimizer])[0]


@pytest.mark.parametrize("prefix", ["", "pre_"])
def test_saved_groups_are_matched_by_identity_and_not_by_position(distributed_optimizer, prefix):
    expected = [group["wd_mult"] for group in distributed_optimizer.optimizer.param_groups]
    assert sorted(expected) == [0, 1]
    state = copy.deepcopy(distributed_optimizer.state_dict())
    groups = state["optimizer"]["param_groups"]
    groups.reverse()
    for group in groups:
        group["tag"] = group[f"{prefix}wd_mult"] = group.pop("wd_mult")
    distributed_optimizer.load_state_dict(state)
    assert [group["tag"] for group in distributed_optimizer.optimizer.param_groups] == expected


def test_a_group_that_was_not_saved_is_an_error(distributed_optimizer):
    state = copy.deepcopy(distributed_optimizer.state_dict())
    del state["optimizer"]["param_groups"][0]
    with pytest.raises((ValueError, KeyError)):
        distributed_optimizer.load_state_dict(state)


def test_the_record_of_a_newer_megatron_npu_is_refused(distributed_optimizer):
    state = distributed_optimizer.state_dict()
    assert state["optimizer"]["megatron_npu"]["version"] == 1
    state["optimizer"]["megatron_npu"]["version"] = 2
    with pytest.raises(CheckpointError, match="Upgrade"):
        distributed_optimizer.load_state_dict(state)


@pytest.mark.host
@pytest.mark.oldest
def test_each_weight_finds_its_own_state_when_some_are_in_fp32(model_parallel):
    config = {"init_norm_weight_in_fp32": True}
    job = Job(style="gpt2", dtype="bfloat16", distributed_optimizer=True, config=config)
    trainer = workload.Trainer(job)
    trainer.step(0)
    (optimizer,) = trainer.optimizer.chained_optimizers
    for weight in trainer.models[0].parameters():
        main = optimizer._get_main_param_and_optimizer_states(weight)["param"]
        assert torch.equal(main.to(weight.dtype), weight.flatten())
