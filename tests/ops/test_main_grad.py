"""Gradients that go straight to `main_grad`, and the optimizer's small tensors as one."""

from unittest import mock

import pytest
import torch

from megatron_npu.ops import flat
from megatron_npu.stubs import adam
from tests.core.transformer.moe.layers import GROUPED, sparse
from tests.harness import workload
from tests.harness.job import Job
from tests.support import ON_NPU, Calls, assert_close

FUSION = {"gradient_accumulation_fusion": True}


def gradients(job):
    with workload.layout(job):
        trainer = workload.Trainer(job)
        with Calls() as calls:
            trainer.forward_backward(0)
        return [p.main_grad for p in trainer.models[0].parameters()], calls.counts


@pytest.mark.parametrize("style", ["llama", "gpt2"])
def test_fused_accumulation_gives_autograds_gradients_without_a_dense_embedding(style):
    job = Job(style, ddp={"overlap_grad_reduce": True})
    (fused, calls), (plain, plain_calls) = gradients(job.but(config=FUSION)), gradients(job)
    for pair in zip(fused, plain, strict=True):
        assert_close(*pair)
    dense = "aten::embedding_dense_backward"
    assert plain_calls[dense] - calls[dense] == calls["aten::index_add_"] == 4
    assert calls["npu::npu_rms_norm_backward"] == (20 if ON_NPU and style == "llama" else 0)


def test_a_hook_on_a_weight_still_changes_its_gradient(model_parallel):
    trainer = workload.Trainer(Job(config=FUSION, global_batch=2))
    model = trainer.models[0]
    weights = model.embedding.word_embeddings.weight, model.decoder.final_layernorm.weight
    for weight in weights:
        weight.register_hook(torch.ones_like)
    trainer.forward_backward(0)
    assert all((weight.main_grad == 1).all() for weight in weights)


def test_batches_hold_each_tensor_once_and_keep_to_their_limits(monkeypatch):
    monkeypatch.setattr(flat, "SMALL", 10)
    monkeypatch.setattr(flat, "MOST_JOINED", 12)
    tensors = [torch.empty(n) for n in (5, 10, 7, 1, 3, 2)]
    eligible = [True] * 4 + [False, True]
    assert sorted(flat.batches(tensors, eligible)) == [[0, 2], [1], [3, 5], [4]]


def test_pooled_tensors_move_once_and_follow_writes():
    tensors = [torch.full((2, n), float(n)).cuda() for n in (1, 3)]
    first = flat.pooled(tensors).add_(1)
    assert flat.pooled(tensors).data_ptr() == first.data_ptr()
    assert [x.tolist() for x in tensors] == [[[2]] * 2, [[4] * 3] * 2]
    assert flat.joined(tensors[::-1]).tolist() == [4] * 6 + [2] * 2


def weights_after_steps(job, offload=False):
    with workload.layout(job):
        trainer = workload.Trainer(job)
        for step in range(3):
            trainer.forward_backward(step)
            with Calls() as calls:
                trainer.optimizer.step()
            for group in trainer.optimizer.param_groups if offload else ():
                for param in group["params"]:
                    param.data = param.data.cpu().cuda()  # as RL hosts do between steps
        return [p.detach().cpu() for p in trainer.models[0].parameters()], calls.counts


@pytest.mark.npu
@pytest.mark.parametrize("distributed", [False, True])
def test_joining_small_tensors_changes_no_bit(monkeypatch, distributed):
    job = Job(dtype="bfloat16", distributed_optimizer=distributed, global_batch=2)
    joined, calls = weights_after_steps(job)
    offloaded, _ = weights_after_steps(job, offload=True)
    monkeypatch.setattr(flat, "SMALL", 0)
    apart, calls_apart = weights_after_steps(job)
    assert all(map(torch.equal, [*joined, *offloaded], apart * 2))
    assert calls_apart["aten::copy_"] - calls["aten::copy_"] == len(apart)


@pytest.mark.npu
def test_large_tensors_whose_gradients_are_neighbours_take_one_launch(monkeypatch):
    def weights_and_launches():
        with mock.patch.object(adam, "adamw_", wraps=adam.adamw_) as update:
            weights, _ = weights_after_steps(job)
        return weights, sum(len(call.args[0]) for call in update.call_args_list) / 3

    job = sparse(8).but(dtype="bfloat16", distributed_optimizer=True, config=GROUPED | FUSION)
    monkeypatch.setattr(flat, "SMALL", 0)
    pooled, few = weights_and_launches()
    monkeypatch.setattr(flat, "_LONGEST_RUN", 0)
    apart, many = weights_and_launches()
    assert all(map(torch.equal, pooled, apart))
    assert many == len(apart)
    assert few <= many - job.layers * 15  # a layer's sixteen expert weights are one run


@pytest.mark.npu
@pytest.mark.parametrize("is_on", [True, False])
def test_the_gemms_add_the_weights_gradients_unless_that_is_switched_off(is_on):
    config = GROUPED | FUSION | ({} if is_on else {"disable_ops": "weight_gradient"})
    job = sparse(4).but(dtype="bfloat16", ddp={"overlap_grad_reduce": True})
    (ours, calls), (plain, _) = (
        gradients(job.but(config=config)),
        gradients(job.but(config=GROUPED)),
    )
    for pair in zip(ours, plain, strict=True):
        assert_close(*pair, torch.bfloat16)
    micro_batches = job.global_batch // job.micro_batch
    for name in ("aten::addmm_", "npu::npu_grouped_matmul_add_"):
        assert calls[name] == is_on * 2 * job.layers * micro_batches
