"""Checkpoints through megatron.core, which every release's wheel has."""

import os
import pkgutil
import resource
from unittest import mock

import pytest
import torch

from megatron_npu.errors import CheckpointError
from tests.harness import checkpoints, workload
from tests.harness.job import Job
from tests.skips import release_in
from tests.support import assert_trains_like

BY_POSITION = "dp_reshardable" if release_in(since="0.15") else "dp_zero_gather_scatter"
BY_NAME = "fully_reshardable" if release_in(since="0.15") else "fully_sharded_model_space"
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True}
DISTRIBUTED = Job(dtype="bfloat16", distributed_optimizer=True)


def fingerprint(trainer):
    if trainer.job.ddp.get("overlap_param_gather"):
        trainer.wrapped[0].start_param_sync(force_sync=True)
    return [
        p.detach().float().cpu().numpy().tobytes() for m in trainer.models for p in m.parameters()
    ]


def save_half_way(job, folder, sharding):
    with workload.layout(job):
        trainer = workload.Trainer(job)
        trainer.step(0), trainer.step(1)
        checkpoints.save(trainer, folder, sharding)
        return [trainer.step(2), trainer.step(3)], fingerprint(trainer)


def resume(job, folder, sharding, rng=True):
    with workload.layout(job, seed=99):
        trainer = workload.Trainer(job)
        checkpoints.load(trainer, folder, sharding, rng)
        return [trainer.step(2), trainer.step(3)], fingerprint(trainer)


CASES = {
    "torch": (Job("gpt2", tp=2), "torch"),
    "torch, distributed": (DISTRIBUTED.but(impl="local"), "torch"),
    "torch, distributed, fp32": (DISTRIBUTED.but(dtype="float32"), "torch"),
    "torch_dist": (Job("gpt2", pp=2), BY_NAME),
    "torch_dist, fp16": (
        Job(dtype="float16", tp=2, optimizer={"initial_loss_scale": 64.0, "loss_scale_window": 3}),
        BY_NAME,
    ),
    "by position": (DISTRIBUTED.but(ddp=OVERLAP), BY_POSITION),
    "by position, fp32": (DISTRIBUTED.but(dtype="float32"), BY_POSITION),
    "by name": (DISTRIBUTED, BY_NAME),
    "by name, fp32": (DISTRIBUTED.but(dtype="float32", style="gpt2"), BY_NAME),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.oldest
@pytest.mark.variations("torch_dist", "torch, distributed, fp32", "by position, fp32", "torch")
def test_four_steps_equal_two_a_save_a_load_and_two_more(ranks, tmp_path, case):
    job, sharding = CASES[case]
    arguments = job.but(dropout=0.1), str(tmp_path), sharding
    expected = ranks(2).call_all(save_half_way, *arguments)
    assert ranks(2).call_all(resume, *arguments) == expected


@pytest.mark.parametrize("distributed", [False, True])
@pytest.mark.oldest
def test_weights_and_optimizer_state_load_under_another_layout(ranks, tmp_path, distributed):
    job, folder = Job(distributed_optimizer=distributed), str(tmp_path)
    expected, _ = ranks(2).call(save_half_way, job.but(tp=2), folder, BY_NAME)
    # Saved by name, the state fits the other kind of layer too.
    for other in (job.but(pp=2), job.but(impl="local")):
        steps, _ = ranks(2).call(resume, other, folder, BY_NAME, False)
        assert sum(steps, ()) == pytest.approx(sum(expected, ()), abs=1e-5)


@pytest.mark.parametrize("placement", [{"tp": 2}, {"pp": 2, "impl": "local"}], ids=str)
@pytest.mark.parametrize("style", ["llama", "gpt2"])
@pytest.mark.variations("gpt2-{'tp': 2}", "llama-{'pp': 2, 'impl': 'local'}")
def test_stock_megatron_trains_on_from_our_weights(stock, ranks, tmp_path, style, placement):
    ranks(2).call(workload.train, Job(style, lr=1e-2, save=str(tmp_path), **placement))
    onward = Job(style, load=str(tmp_path), first_step=3, steps=2)
    expected = stock.call(workload.train, onward.but(impl="local"))
    assert_trains_like(ranks(2).call(workload.train, onward.but(**placement)), expected)
    assert b"megatron_npu" not in b"".join(path.read_bytes() for path in tmp_path.iterdir())


def test_stock_megatron_loads_our_torch_format_file(stock, tmp_path):
    job = Job(impl="local", lr=1e-2)
    (expected, _), _ = save_half_way(job, str(tmp_path), "torch")[0]
    loss = stock.call(workload.train_from_file, job.but(first_step=2), str(tmp_path / "state-0.pt"))
    assert loss == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("sharding", ["torch", BY_POSITION])
@pytest.mark.parametrize(
    ("saved", "ours"), [("local", "transformer_engine"), ("transformer_engine", "local")]
)
def test_state_by_position_is_refused_by_the_other_layers(tmp_path, sharding, saved, ours):
    save_half_way(DISTRIBUTED.but(impl=saved), str(tmp_path), sharding)
    with pytest.raises(CheckpointError, match=f"Pass --transformer-impl {saved}"):
        resume(DISTRIBUTED.but(impl=ours), str(tmp_path), sharding)


def save_while_training(job, folder, persistent):
    queue = pkgutil.resolve_name(
        "megatron.core.dist_checkpointing.strategies.async_utils:AsyncCallsQueue"
    )(persistent)
    strategy = {"async_strategy": "mcore"} if release_in(since="0.17") else {}
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (1000, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    with workload.layout(job):
        trainer = workload.Trainer(job)
        trainer.step(0), trainer.step(1)
        request = checkpoints.save(
            trainer, folder, BY_POSITION, async_sharded_save=True, **strategy
        )
        with mock.patch.dict(os.environ, RANKS_CHILD_SETUP="megatron_npu:exec_adaptation"):
            queue.schedule_async_request(request)
        result = [trainer.step(2), trainer.step(3)], fingerprint(trainer)
        queue.maybe_finalize_async_calls(blocking=True)
        queue.close()
        if (
            persistent and request.preload_fn
        ):  # each tensor that the worker gets holds a file descriptor
            assert len(set(resource.getrlimit(resource.RLIMIT_NOFILE))) == 1
        return result


needs_async = pytest.mark.releases(before="0.20", reason="needs nvidia-resiliency-ext from 0.20")


@needs_async
@pytest.mark.parametrize("persistent", [False, True])
def test_an_asynchronous_save_holds_the_step_at_which_it_began(ranks, tmp_path, persistent):
    job, folder = DISTRIBUTED.but(dropout=0.1), str(tmp_path)
    expected = ranks(2).call_all(save_while_training, job, folder, persistent)
    assert ranks(2).call_all(resume, job, folder, BY_POSITION) == expected


@needs_async
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_staged_tensors_are_copies(device):
    from megatron.core.dist_checkpointing.strategies.filesystem_async import FileSystemWriterAsync

    source = torch.ones(3, device=device)
    ((_, _, (_, ((_, staged),))),) = FileSystemWriterAsync.preload_tensors(
        [("f", "k", ([], [(0, source)]))]
    )
    source.zero_()
    assert staged.is_cpu
    assert staged.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("impl", "name"),
    [
        ("transformer_engine", "self_attention.kv_layernorm.weight"),
        ("local", "self_attention.linear_kv_up_proj.layer_norm_weight"),
    ],
)
def test_the_latent_attention_norms_of_the_other_layers_are_refused(model_parallel, impl, name):
    layer = workload.make_model(Job(impl=impl)).decoder.layers[0]
    with pytest.raises(CheckpointError, match=name):
        layer.load_state_dict({name: torch.ones(4)}, strict=False)
