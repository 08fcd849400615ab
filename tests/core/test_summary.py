"""The start-up summary says what ran, and what did not."""

import collections

import pytest
import torch

from megatron_npu.features.summary import Summary
from megatron_npu.ops import usage
from megatron_npu.ops.registry import OPERATORS
from tests.harness import workload
from tests.harness.job import Job
from tests.support import ADAPTATION, DEVICE, ON_NPU

HALF = Job(dtype="bfloat16")


@pytest.fixture
def summarize(monkeypatch, caplog, model_parallel):
    for record in ("forms", "fallbacks"):
        monkeypatch.setattr(usage, record, collections.defaultdict(set))

    def summarize(job):
        trainer, summary = workload.Trainer(job), Summary(ADAPTATION._patcher.backend, "0.99")
        trainer.step(0)
        caplog.clear()
        for _ in range(2):
            summary.after(lambda block: None, trainer.models[0].decoder)
        (message,) = caplog.messages
        head, *sections = message.split("\n  ")
        return head, dict(section.split(": ", 1) for section in sections)

    return summarize


def test_it_names_the_backend_the_release_and_the_operators_in_use(summarize):
    head, sections = summarize(HALF.but(config={"disable_ops": "adamw", "use_fused_swiglu": False}))
    assert f"backend {DEVICE}" in head
    assert ("emulated" in head) == ADAPTATION.emulated
    assert f"Megatron 0.99, torch {torch.__version__}" in head
    kernels = {"cross_entropy": ", ".join(sorted(OPERATORS["cross_entropy"].kernels))}
    kernels |= {"rms_norm": "npu_rms_norm", "rotary": "npu_rotary_mul"}
    kernels["attention"] = "npu_fusion_attention"
    used = (f"{name} ({kernel if ON_NPU else 'PyTorch form'})" for name, kernel in kernels.items())
    assert sections == {
        "in use": ", ".join(used),
        "fell back": "none",
        "switched off": "swiglu (use_fused_swiglu), adamw (disable_ops)",
    }


def test_it_says_when_the_fused_loss_is_off(summarize):
    _, sections = summarize(Job(layers=1, config={"disable_ops": "cross_entropy"}))
    assert "cross_entropy" not in sections["in use"]
    assert sections["switched off"] == "cross_entropy (disable_ops)"


@pytest.mark.npu
def test_it_says_what_fell_back_and_why(summarize):
    _, sections = summarize(HALF.but(layers=1, heads=1, groups=1, config={"kv_channels": 800}))
    assert sections["fell back"] == "attention (npu_fusion_attention needs a head size up to 768)"
    assert "attention" not in sections["in use"]
    assert "adamw (_fused_adamw_)" in sections["in use"]
