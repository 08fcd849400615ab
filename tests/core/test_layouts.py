"""Every layout trains as one rank of stock Megatron does, under torchrun."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_npu.errors import OptionError
from tests.harness import workload
from tests.harness.job import Job
from tests.support import assert_trains_like

SP = {"sequence_parallel": True}
FUSION = {"gradient_accumulation_fusion": True}
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 10_000}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SELECTIVE = {"recompute_granularity": "selective"}
# GPT-2 has biases, and embeddings that are tied to the output layer.
LLAMA, GPT2 = Job("llama", layers=4), Job("gpt2", layers=4)

ON_TWO_RANKS = {
    "data": LLAMA,
    "tensor": LLAMA.but(tp=2),
    "tensor, local": GPT2.but(tp=2, impl="local"),
    "tensor, not initialised": LLAMA.but(tp=2, config={"perform_initialization": False}),
    "sequence": GPT2.but(tp=2, config=SP | FUSION),
    "sequence, local": LLAMA.but(tp=2, impl="local", config=SP),
    "pipeline": LLAMA.but(pp=2),
    "pipeline, tied": GPT2.but(pp=2, config=FUSION),
    "interleaved, batched": GPT2.but(pp=2, vpp=2),
    "interleaved, overlapped": LLAMA.but(
        pp=2, vpp=2, config={"overlap_p2p_comm": True, "batch_p2p_comm": False}
    ),
    "uneven stages": LLAMA.but(pp=2, config={"num_layer_list": "3,1"}),
    "distributed optimizer": GPT2.but(distributed_optimizer=True),
    "overlapped reduce and gather": GPT2.but(
        distributed_optimizer=True, ddp=OVERLAP, config=FUSION
    ),
    "full recomputation": LLAMA.but(tp=2, config=FULL | SP),
    "selective recomputation": GPT2.but(pp=2, config=SELECTIVE),
    "recomputed MLPs": GPT2.but(tp=2, config=SELECTIVE | {"recompute_modules": ["mlp"]}),
    "recomputed norms": LLAMA.but(
        impl="local", config=SELECTIVE | {"recompute_modules": ["layernorm"]}
    ),
    "frozen weights": LLAMA.but(frozen="linear_fc2", tp=2, config=FUSION | SP),
    "frozen weights, overlapped": LLAMA.but(
        frozen="linear_proj", distributed_optimizer=True, ddp=OVERLAP, config=FUSION
    ),
    "fp16": LLAMA.but(
        dtype="float16", tp=2, config=FUSION, optimizer={"initial_loss_scale": 256.0}
    ),
    "bf16": LLAMA.but(dtype="bfloat16", distributed_optimizer=True, ddp=OVERLAP, config=FUSION),
}
ON_FOUR_RANKS = {
    "tensor and pipeline": GPT2.but(tp=2, pp=2, config=SP | FUSION),
    "uneven middle stages": LLAMA.but(layers=6, pp=4, config={"num_layer_list": [1, 2, 1, 2]}),
}


@pytest.mark.parametrize("name", [*ON_TWO_RANKS, *ON_FOUR_RANKS])
@pytest.mark.variations(
    "tensor, not initialised",
    "recomputed MLPs",
    "recomputed norms",
    "distributed optimizer",
    "frozen weights",
    "sequence, local",
    "tensor, local",
    "tensor",
    "uneven middle stages",
    "interleaved, batched",
    "pipeline",
    "data",
    "fp16",
)
def test_a_layout_equals_one_stock_rank(oracle, ranks, name):
    job, expected = oracle((ON_TWO_RANKS | ON_FOUR_RANKS)[name])
    history = ranks(2 if name in ON_TWO_RANKS else 4).call(workload.train, job)
    assert_trains_like(history, expected, job.dtype)


@pytest.mark.parametrize("recompute", [FULL, SELECTIVE], ids=["full", "selective"])
@pytest.mark.parametrize(
    "sequence", [pytest.param({}, marks=pytest.mark.exhaustive), SP], ids=["tensor", "sequence"]
)
@pytest.mark.variations("sequence-selective")
def test_recomputation_repeats_the_dropout(ranks, recompute, sequence):
    job = Job(tp=2, dropout=0.2, config=sequence)
    expected = ranks(2).call(workload.train, job)
    history = ranks(2).call(workload.train, job.but(config=sequence | recompute))
    assert history["loss"] == pytest.approx(expected["loss"], abs=1e-6)
    assert history["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-6)
    assert (
        expected["loss"][0]
        != ranks(2).call(workload.train, job.but(dropout=0.0, steps=1))["loss"][0]
    )


def overflow_then_recover(job):
    with workload.layout(job):
        trainer, steps = workload.Trainer(job), []
        for step in range(job.steps):
            before = [parameter.detach().clone() for parameter in trainer.models[0].parameters()]
            trainer.step(step)
            is_unchanged = all(map(torch.equal, before, trainer.models[0].parameters()))
            steps.append((is_unchanged, trainer.optimizer.get_loss_scale().item()))
        return steps


@pytest.mark.parametrize("placement", [{"pp": 2}, {"distributed_optimizer": True}], ids=str)
def test_an_fp16_overflow_skips_the_step_on_every_rank_and_lowers_the_scale(ranks, placement):
    scaling = {"initial_loss_scale": 2.0**22, "hysteresis": 1}
    first, second = ranks(2).call_all(
        overflow_then_recover, Job(dtype="float16", steps=8, optimizer=scaling, **placement)
    )
    assert first == second
    assert first[0] == (True, 2.0**21)
    assert not first[-1][0]


def test_a_bias_trains_beside_a_frozen_weight(model_parallel):
    def bias_gradient(frozen):
        model.decoder.layers[0].self_attention.linear_qkv.weight.requires_grad_(not frozen)
        loss = model(tokens, tokens % 32, None, labels=tokens).mean()
        return torch.autograd.grad(loss, model.decoder.layers[0].self_attention.linear_qkv.bias)[0]

    model, tokens = workload.make_model(Job("gpt2")), torch.randint(256, (2, 32)).cuda()
    torch.testing.assert_close(bias_gradient(frozen=True).cpu(), bias_gradient(frozen=False).cpu())


def layer_numbers(job):
    with workload.layout(job):
        return [layer.layer_number for layer in workload.make_model(job).decoder.layers]


def test_uneven_stages_number_their_layers_globally(ranks):
    assert ranks(2).call_all(
        layer_numbers, Job(layers=5, pp=2, config={"num_layer_list": "1, 4"})
    ) == [[1], [2, 3, 4, 5]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_layer_list": "4"}, "an entry for each of the 2 pipeline stages"),
        ({"num_layer_list": "2,3"}, "add up to the 4 layers"),
        ({"num_layer_list": "4,0"}, "positive whole numbers"),
        ({"num_layer_list": "2;2"}, "positive whole numbers"),
        (
            {"num_layer_list": "2,2", "virtual_pipeline_model_parallel_size": 2},
            "both place the layers",
        ),
    ],
)
def test_bad_layer_lists_are_refused(settings, message):
    with pytest.raises(OptionError, match=message):
        workload.make_config(Job(layers=4, pp=2, config=settings))


def exchange_both_ways():
    from megatron.core.pipeline_parallel.p2p_communication import _batched_p2p_ops

    rank = dist.get_rank()
    forward, backward, from_prev, from_next = (
        torch.tensor([tag]).cuda() for tag in (10.0 + rank, 20.0 + rank, 0.0, 0.0)
    )
    for work in _batched_p2p_ops(
        tensor_send_prev=backward,
        tensor_recv_prev=from_prev,
        tensor_send_next=forward,
        tensor_recv_next=from_next,
        group=dist.group.WORLD,
        prev_pipeline_rank=1 - rank,
        next_pipeline_rank=1 - rank,
    ):
        work.wait()
    return from_prev.item(), from_next.item()


@pytest.mark.host  # only virtual stages send both ways at once, and on an NPU not in a batch
def test_messages_pair_up_when_both_neighbours_are_one_rank(ranks):
    assert ranks(2).call_all(exchange_both_ways) == [(11, 21), (10, 20)]


def test_a_frozen_tied_embedding_on_two_stages(oracle, ranks):
    job, _ = oracle(Job(style="gpt2"))
    assert_trains_like(
        ranks(2).call(train_with_frozen_ends, job.but(pp=2)), train_with_frozen_ends(job)
    )


def train_with_frozen_ends(job):
    make_model = workload.make_model

    def frozen(*args):
        model = make_model(*args)
        model.shared_embedding_or_output_weight().requires_grad_(False)
        return model

    with mock.patch.object(workload, "make_model", frozen):
        return workload.train(job)
