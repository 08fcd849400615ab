"""The keys of a model file's `patch` object, each through a real training step."""

import json
import math

import pytest
import torch
from megatron.core import distributed
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer.module import Float16Module

from megatron_npu.errors import OptionError
from megatron_npu.ops import flat
from megatron_npu.settings.options.files import read_options
from tests.harness import checkpoints, workload
from tests.harness.job import Job
from tests.support import ON_NPU, Calls, assert_trains_like


def job_with(patch, **fields):
    return Job(config=dict(read_options({"patch": patch})), **fields)


def step_with_norm(trainer, norm):
    """Return the step's results, and the norm of the gradients that Adam saw."""
    trainer.forward_backward(0)
    grads = [param.main_grad for param in trainer.models[0].parameters()]
    torch._foreach_mul_(grads, norm / torch.cat([g.flatten() for g in grads]).norm().item())
    success, reported, _ = trainer.optimizer.step()
    return success, reported, torch.cat([g.flatten() for g in grads]).norm().item()


def expected_norms(norms, decay):
    yield norms[0]
    mean, variance = min(3 * norms[0], 1), 0
    for norm in norms[1:]:
        threshold = mean + 3 * variance**0.5
        yield min(norm, threshold)
        if norm <= threshold:
            mean = decay * mean + (1 - decay) * norm
            variance = decay * variance + (1 - decay) * (mean - norm) ** 2


@pytest.mark.parametrize("sharding", ["torch", "fully_sharded_model_space"])
def test_adaptive_clipping_follows_its_recurrence_across_a_resume(tmp_path, caplog, sharding):
    job = job_with({"adaptive_clip_grad_norm": {"clip_grad_ema_decay": 0.5}}, global_batch=2)
    norms, seen = [2.0, 0.4, 3.0, 0.2, 40.0, 0.1, 1.5], []
    with workload.layout(job):
        trainer = workload.Trainer(job)
        for index, norm in enumerate(norms):
            if index == 4:
                checkpoints.save(trainer, tmp_path, sharding)
                checkpoints.load(trainer := workload.Trainer(job), tmp_path, sharding)
            success, reported, applied = step_with_norm(trainer, norm)
            assert success
            assert reported == pytest.approx(applied, rel=1e-4)
            seen.append(applied)
        assert seen == pytest.approx(list(expected_norms(norms, 0.5)), rel=1e-4)
        assert caplog.text.count("is a spike") == 1
        before = trainer.models[0].output_layer.weight.clone()
        assert not step_with_norm(trainer, math.inf)[0]
        assert torch.equal(before, trainer.models[0].output_layer.weight)


ASYNC = {
    "distributed": {"distributed_optimizer": True, "tp": 2},
    "fsdp": {"fsdp": True},
    "experts": {"moe": {"num_moe_experts": 4}},
}


@pytest.mark.parametrize("case", ASYNC)
def test_clip_grad_async_trains_as_stock(ranks, oracle, case):
    job, expected = oracle(job_with({"clip_grad_async": True}, **ASYNC[case]))
    job.config["expert_model_parallel_size"] = 2 if job.moe else 1
    assert max(expected["grad_norm"]) > 1  # so that it clips
    assert_trains_like(ranks(2).call(workload.train, job), expected)


@pytest.mark.parametrize("is_async", [False, True])
def test_clip_grad_async_reads_nothing_back(is_async):
    job = job_with({"clip_grad_async": is_async}, global_batch=2)
    with workload.layout(job):
        trainer = workload.Trainer(job)
        assert step_with_norm(trainer, 4.0)[2] == pytest.approx(1.0, rel=1e-4)
        trainer.forward_backward(1)
        with Calls() as calls:
            trainer.optimizer.step()
    assert bool(calls.counts["aten::_local_scalar_dense"]) != is_async


class Diffusion(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.gain = config, torch.nn.Parameter(torch.ones(8))
        self.ae, self.predictor = torch.nn.Linear(8, 8).requires_grad_(False), torch.nn.Linear(8, 8)

    def forward(self, video):
        self.latents = self.ae(video)
        return self.predictor(self.latents.bfloat16()) * self.gain


@pytest.mark.parametrize("fsdp", [False, True])
@pytest.mark.parametrize("is_on", [True, False])
def test_ae_float32(model_parallel, is_on, fsdp):
    config = workload.make_config(job_with({"ae_float32": is_on}, dtype="bfloat16"))
    model, video = Diffusion(config).cuda(), torch.randn(4, 8).cuda()
    exact, start = model.ae(video), model.predictor.weight.detach().bfloat16().cpu()
    kind = (
        distributed.TorchFullyShardedDataParallel if fsdp else distributed.DistributedDataParallel
    )
    wrapped = kind(
        config, distributed.DistributedDataParallelConfig(), Float16Module(config, model)
    )
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.1, bf16=True), [wrapped])
    (output := wrapped(video)).sum().backward()
    assert optimizer.step()[0]
    assert output.dtype == torch.float32
    assert torch.equal(model.latents.float(), exact) == is_on
    moved = flat.local(model.predictor.weight).detach().cpu() - start
    assert moved.abs().max() > 0.05


@pytest.mark.parametrize("is_on", [True, False])
def test_infer_fa_chooses_the_kernel_that_decodes_after_training(is_on):
    job = job_with({"infer_fa": is_on}, dtype="bfloat16", global_batch=2)
    with workload.layout(job):
        trainer = workload.Trainer(job)
        trainer.step(0)
        attention = trainer.models[0].decoder.layers[0].self_attention.core_attention.eval()
        q, k = (
            torch.randn(6, 1, 4, 16).bfloat16().cuda(),
            torch.randn(6, 1, 2, 16).bfloat16().cuda(),
        )
        with torch.no_grad():
            full = attention(q, k, k, None)[-1:]
            with Calls() as calls:
                cached = attention(q[-1:], k, k, None)
    torch.testing.assert_close(cached.cpu(), full.cpu(), atol=2e-2, rtol=0)
    assert ("npu_fused_infer_attention_score" in calls.npu) == (ON_NPU and is_on)


@pytest.mark.host
def test_a_model_file_gives_its_keys_their_context(tmp_path):
    model = {
        "model_id": "vlm",
        "ae": {"dtype": "bf16"},
        "image_encoder": {"vision_encoder": {"num_layers": 2}, "tp": 1, "cp": 2, "pp": 1},
        "patch": {"ae_float32": True, "bridge_patch": False, "adaptive_clip_grad_norm": True},
    }
    (tmp_path / "model.json").write_text(json.dumps(model))
    assert read_options(tmp_path / "model.json") == {
        "ae_float32": False,
        "adaptive_clip_grad_norm": 0.99,
        "module_layouts": {"image_encoder": {"tp": 1, "cp": 2, "pp": 1}},
    }
    assert read_options({"model_id": "vlm"}) == {}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.host
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("patch: {clip_grad_asinc: true}", "Did you mean clip_grad_async"),
        ("patch: {scale_grad: 'true'}", "scale_grad must be a bool"),
        ("patch: {use_fsdp1: {param_type: bf16}}", "use_fsdp1 .*Did you mean param_dtype"),
        (
            "patch: {adaptive_clip_grad_norm: {clip_grad_ema_decay: 1}}",
            "decay must be a number below",
        ),
        ("patch: {bridge_patch: true}", "megatron-npu convert"),
        ("{patch: {infer_fa: true}, generation_config: {kv_cache: false}}", "kv_cache"),
        (BOMB + "patch: {num_layer_list: *a60}", "num_layer_list must be"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_key_is_named_with_its_file(tmp_path, text, message):
    (tmp_path / "model.yaml").write_text(text)
    with pytest.raises(OptionError, match=f"model.yaml: .*{message}"):
        read_options(tmp_path / "model.yaml")
