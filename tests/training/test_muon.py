"""Muon and QK-clip against their formulas in fp64, under each layout, and across a restart."""

import numpy
import pytest
import torch

from tests.harness import workload
from tests.harness.job import Job
from tests.harness.watching import train
from tests.skips import needs_training
from tests.support import ON_NPU, Calls, assert_close
from tests.training.runs import observe, under_each_script
from tests.training.scripts import SMALL, STYLES, data_flags

pytestmark = pytest.mark.releases(since="0.18", reason="has Muon from a package")
MUON = f"{STYLES['llama']} --bf16 --optimizer muon --attention-dropout 0 --hidden-dropout 0"
CLIP = "--qk-clip --qk-clip-threshold 0.05"
SHARDED = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
LAYOUTS = {
    "sharded": f"{SHARDED} {CLIP}",
    "TP": f"--tensor-model-parallel-size 2 --sequence-parallel {CLIP}",
    "PP": "--pipeline-model-parallel-size 2",
    "EP": "--num-experts 4 --expert-model-parallel-size 2 --moe-grouped-gemm "
    "--use-distributed-optimizer",
    "torch format": "--ckpt-format torch",
}
MLA = {"multi_latent_attention": True, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_head_dim": 8}
MLA |= {"qk_pos_emb_head_dim": 4, "v_head_dim": 8, "num_query_groups": 4, "rope_type": "rope"}


def clip_qk(models):
    from megatron.core.optimizer import qk_clip

    return qk_clip.clip_qk(models)


def orthogonalized(x):
    """Five steps of Jordan's quintic iteration, on the singular values."""
    left, values, right = torch.linalg.svd(x, full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right * max(x.shape) ** 0.5


def test_two_steps_of_muon_follow_its_formula(model_parallel):
    settings = {"optimizer": "muon", "muon_momentum": 0.9, "muon_nesterov": True, "clip_grad": 0}
    settings |= {"muon_coefficient_type": "simple", "muon_fp32_matmul_prec": "highest"}
    job = Job(layers=1, optimizer=settings)
    trainer = workload.Trainer(job)
    weight = trainer.models[0].decoder.layers[0].mlp.linear_fc2.weight
    expected, momentum = weight.detach().cpu().double(), 0
    for step in range(2):
        trainer.forward_backward(step)
        grad, before = weight.main_grad.cpu().double(), expected
        trainer.optimizer.step()
        momentum = 0.9 * momentum + 0.1 * grad
        update = orthogonalized(0.9 * momentum + 0.1 * grad)
        expected = expected * (1 - job.lr * 0.1) - job.lr * update
        error = weight.detach().cpu() - expected
        assert error.norm() < 1e-3 * (expected - before).norm()


def largest_logits(trainer):
    """Run a step's forward and backward, and return each head's largest logit by its formula."""
    attention, found = trainer.models[0].decoder.layers[0].self_attention.core_attention, []

    def watch(module, operands):
        q, k = (x.detach().cpu().double() for x in operands[:2])
        k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
        scores = torch.einsum("ibnd,jbnd->nbij", q, k) * module.softmax_scale
        future = torch.ones(len(q), len(q)).triu(1) > 0
        found.append(scores.masked_fill(future, -torch.inf).flatten(1).amax(1))

    hook = attention.register_forward_pre_hook(watch)
    trainer.forward_backward(0)
    hook.remove()
    return torch.stack(found).amax(0)


@pytest.mark.parametrize(
    "config",
    [{"add_qkv_bias": True, "attention_output_gate": True}, MLA],
    ids=["grouped queries", "MLA"],
)
def test_qk_clip_brings_the_logits_to_the_threshold(model_parallel, config):
    trainer = workload.Trainer(Job(layers=1, config=config | {"qk_clip": True}))
    for name, parameter in trainer.models[0].named_parameters():
        if name.endswith("linear_qkv.bias"):
            parameter.data.copy_(torch.randn(parameter.shape))
    with Calls() as calls:
        before = largest_logits(trainer)
    assert ("npu_fusion_attention" in calls.npu) == ON_NPU
    worst = before if "q_lora_rank" in config else before.view(2, 2).amax(1).repeat_interleave(2)
    trainer.config.qk_clip_threshold = threshold = worst.mean().item()
    logged = clip_qk(trainer.wrapped)
    assert logged == pytest.approx(before.max().item(), rel=1e-5)
    assert_close(largest_logits(trainer), before * (threshold / worst).clamp(max=1))


def clipped_losses(job):
    with workload.layout(job):
        trainer, losses = workload.Trainer(job), []
        for step in range(3):
            losses.append(trainer.step(step)[0])
            if trainer.config.qk_clip:
                clip_qk(trainer.wrapped)
    return losses


@pytest.mark.parametrize(
    "layout",
    [{"tp": 2}, {"distributed_optimizer": True}, {"cp": 2}, {"cp": 2, "comm": "a2a"}],
    ids=["TP", "sharded", "ring", "Ulysses"],
)
@pytest.mark.variations("TP", "ring")
def test_two_ranks_clip_as_one_does(ranks, oracle, layout):
    job, _ = oracle(Job(dtype="bfloat16", init_std=0.1))
    clipping = {"qk_clip": True, "qk_clip_threshold": 0.2}
    one, unclipped = (clipped_losses(job.but(config=each)) for each in (clipping, {}))
    layout = dict(layout)
    config = clipping | {"cp_comm_type": layout.pop("comm", None)}
    two = ranks(2).call(clipped_losses, job.but(**layout, config=config))
    assert numpy.abs(numpy.subtract(two, one)).max() < 2e-3 < abs(one[2] - unclipped[2]) / 5


@needs_training
@under_each_script
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.variations(*(f"{layout}-ours" for layout in [*LAYOUTS][1:]))
def test_a_run_resumes_exactly(pretrainers, tmp_path, layout, script):
    flags = f"{MUON} {LAYOUTS[layout]}"
    whole = train(pretrainers, f"{flags} --save {tmp_path} --save-interval 2", script=script)
    assert whole.steps[4][0] < whole.steps[1][0]
    resumed = train(pretrainers, f"{flags} --load {tmp_path} --ckpt-step 2", script=script)
    resumed.assert_ends_as(whole)


@needs_training
@pytest.mark.host
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer soap", "compiled for CUDA"),
        ("--qk-clip --qk-layernorm", "would undo"),
        ("--qk-clip --swap-optimizer", "does not combine with --swap-optimizer"),
        ("--optimizer muon --fp16", "Train in bf16"),
        ("--optimizer muon --bf16 --use-distributed-optimizer --o2-optimizer", "are for Adam"),
    ],
    ids=["SOAP", "norm", "swapping", "fp16", "bf16 moments"],
)
def test_what_cannot_work_is_refused(pretrainers, flags, message):
    assert message in observe(pretrainers, f"{data_flags()} {flags}", SMALL).error
