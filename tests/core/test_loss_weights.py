"""Through megatron.core alone: what a host's losses and gradients must not depend on."""

from unittest import mock

import pytest
import torch
from megatron.core import parallel_state

from megatron_npu.ops import main_grad
from tests.harness import workload
from tests.harness.batches import own_rows
from tests.harness.job import Job
from tests.skips import needs_emulator, release_in
from tests.support import assert_trains_like

pytestmark = pytest.mark.oldest

BALANCED = Job(
    steps=1, moe={"num_moe_experts": 4, "moe_aux_loss_coeff": 3.0, "moe_z_loss_coeff": 0.1}
)


def masked_gradient_norm(job, counted):
    """Each sample counts its first tokens, and a sample whose first token is even counts none."""

    def forward_step(job, batches, model):
        tokens = next(batches)
        mask = (torch.arange(job.length) < counted) & (tokens[:, :1] % 2 == 1)
        mask = mask[:, own_rows([job.length])].cuda()
        losses = model(**workload.model_inputs(job, tokens.cuda()))

        def loss(losses):  # as NVIDIA's script of each release has it
            count = mask.sum().int()
            if release_in(before="0.13"):
                torch.distributed.all_reduce(
                    count, group=parallel_state.get_context_parallel_group()
                )
            return (losses * mask).sum(), count, {"loss": losses.detach().mean()}

        return losses, loss

    with mock.patch.object(workload, "forward_step", forward_step):
        return workload.train(job)["grad_norm"][0]


def test_the_routers_gradient_under_context_parallelism(ranks, oracle):
    job, expected = oracle(BALANCED)
    assert_trains_like(ranks(2).call(workload.train, job.but(cp=2)), expected)


@pytest.mark.parametrize("per_token", [False, True], ids=["mean", "per token"])
@pytest.mark.parametrize("layout", [{"cp": 2}, {"tp": 2}], ids=["context", "sequence"])
@pytest.mark.variations("sequence-per token", "sequence-mean")
def test_uneven_and_empty_masks_give_one_ranks_gradient(ranks, oracle, layout, per_token):
    job = oracle(BALANCED)[0].but(micro_batch=1, config={"calculate_per_token_loss": per_token})
    assert set((job.tokens(0)[:, 0] % 2).tolist()) == {0, 1}
    expected = masked_gradient_norm(job, 5)
    assert expected > 0  # and so no NaN
    split = job.but(**layout, config=job.config | {"sequence_parallel": "tp" in layout})
    assert ranks(2).call(masked_gradient_norm, split, 5) == pytest.approx(expected, rel=1e-4)


def train_on_gathered_logits(job):
    inputs = workload.model_inputs
    with mock.patch.object(
        workload, "model_inputs", lambda *args: inputs(*args) | {"runtime_gather_output": True}
    ):
        return workload.train(job)


def test_gathered_logits_give_the_same_loss(ranks, oracle):
    job, expected = oracle(Job())
    assert_trains_like(ranks(2).call(train_on_gathered_logits, job.but(tp=2)), expected)


def balancing_gradient(padding):
    """The router's gradient and counts from 10 tokens, with a host's mask over the rest."""
    job = BALANCED.but(
        layers=1,
        moe=BALANCED.moe
        | {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"},
    )
    with workload.layout(job):
        router = workload.make_model(job).decoder.layers[0].mlp.router
        x = torch.randn(30, 1, job.hidden, generator=torch.Generator().manual_seed(0))[
            : 10 + padding
        ].cuda()
        mask = {"padding_mask": (torch.arange(len(x)) >= 10)[:, None].cuda()} if padding else {}
        (router(x, **mask)[0] * 0).sum().backward()
        return router.weight.grad.cpu(), router.local_tokens_per_expert.cpu()


@pytest.mark.releases(since="0.16", reason="routers take a mask from then")
def test_a_hosts_padding_mask_counts_for_the_losses_and_the_bias():
    expected = balancing_gradient(0)
    assert expected[0].any()
    torch.testing.assert_close(balancing_gradient(20), expected)


@needs_emulator
def test_ddps_hook_waits_for_the_stream_that_wrote_to_main_grad():
    """From 0.16 Megatron builds DDP on a side stream, and its hooks then run on that stream."""
    job = Job(ddp={"overlap_grad_reduce": True}, config={"gradient_accumulation_fusion": True})
    waits, kind = [], type(torch.cuda.current_stream())
    with workload.layout(job):
        with torch.cuda.stream(side := torch.cuda.Stream()):
            trainer = workload.Trainer(job)
        with mock.patch.object(kind, "wait_stream", lambda *pair: waits.append(pair)):
            trainer.forward_backward(0)
        model = trainer.models[0]
    written = [name for name, p in model.named_parameters() if main_grad._STREAM in vars(p)]
    assert {"embedding.word_embeddings.weight", "output_layer.weight"} < set(written)
    micro_batches = job.global_batch // job.micro_batch
    assert waits.count((side, torch.cuda.current_stream())) == micro_batches * len(written)


def peak_over_weights_when_loading(job):
    with workload.layout(job):
        trainer = workload.Trainer.__new__(workload.Trainer)
        trainer.job, trainer.models = job, [workload.make_model(job)]
        trainer.save_weights(job.save)
        weights = sum(param.nbytes for param in trainer.models[0].parameters())
        saved = [param.detach().cpu() for param in trainer.models[0].parameters()]
        for param in trainer.models[0].parameters():
            param.data.zero_()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        trainer.load_weights(job.save)
        peak = torch.cuda.max_memory_allocated() - before + weights
        loaded = [param.detach().cpu() for param in trainer.models[0].parameters()]
    assert all(map(torch.equal, loaded, saved))
    return peak / weights


@pytest.mark.npu
@pytest.mark.parametrize("grouped", [True, False], ids=["grouped", "sequential"])
def test_loading_experts_holds_no_second_copy(tmp_path, grouped):
    job = Job(hidden=128, ffn=512, moe={"num_moe_experts": 8}, config={"moe_grouped_gemm": grouped})
    assert peak_over_weights_when_loading(job.but(save=str(tmp_path))) < 1.15


def train_with_instances(job, count):
    initialize = parallel_state.initialize_model_parallel

    def with_instances(*args, **kwargs):
        initialize(*args, **kwargs, num_distributed_optimizer_instances=count)

    with mock.patch.object(parallel_state, "initialize_model_parallel", with_instances):
        ddp = {"num_distributed_optimizer_instances": count}
        return workload.train(job.but(distributed_optimizer=True, ddp=ddp))


@pytest.mark.parametrize("experts", [1, 2], ids=["dense", "expert parallelism"])
def test_two_instances_of_the_optimizer_train_as_one_plain_rank(ranks, oracle, experts):
    job, expected = oracle(Job(moe={"num_moe_experts": 4} if experts > 1 else {}))
    job = job.but(config={"expert_model_parallel_size": experts})
    assert_trains_like(ranks(2 * experts).call(train_with_instances, job, 2), expected)
