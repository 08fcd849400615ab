"""A newer kernel that is missing or wrong is found out, and the job goes on without it."""

import inspect
from unittest import mock

import pytest
import torch

from megatron_npu.backends import npu
from megatron_npu.diagnostics.doctor import operators
from megatron_npu.ops import main_grad
from megatron_npu.ops.registry import OPERATOR_OF_KERNEL
from megatron_npu.ops.trial import TRIALS
from tests.skips import needs_emulator
from tests.support import Calls, fresh_trials

pytestmark = [pytest.mark.npu, needs_emulator]
NPU = torch.device("npu") if hasattr(torch, "npu") else None
OF_TORCH_NPU = {trial.use: trial for trial in TRIALS if trial.kernel.startswith("npu_")}


def change(monkeypatch, kernel, changed):
    from megatron_npu.emulator.kernels.registration import _kernels

    right = _kernels[kernel]

    def faulty(**given):
        return changed(right(**given))

    faulty.__signature__ = inspect.signature(right)
    monkeypatch.setitem(_kernels, kernel, faulty)


def doubled(results):
    if isinstance(results, torch.Tensor):
        return results.mul_(2)
    return results[0] * 2, *results[1:]


def missing(results):
    raise RuntimeError("aclnnSomething not in libopapi.so")


def test_each_passes_unseen_and_draws_none_of_the_jobs_random_numbers():
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    with fresh_trials(), Calls() as calls:
        assert all(trial.passes(NPU) for trial in TRIALS)
    assert not calls.counts
    assert all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state())))


@pytest.mark.parametrize("use", OF_TORCH_NPU)
@pytest.mark.parametrize(("fault", "words"), [(doubled, "wrong result"), (missing, "newer")])
def test_a_faulty_kernel_fails_its_trial(monkeypatch, notices, use, fault, words):
    change(monkeypatch, OF_TORCH_NPU[use].kernel, fault)
    with fresh_trials():
        assert not OF_TORCH_NPU[use].passes(NPU)
    (notice,) = notices()
    assert use in notice
    assert words in notice


def test_a_wrong_gradient_of_the_sinks_fails_their_trial(monkeypatch):
    change(monkeypatch, "npu_fusion_attention_grad_v2", lambda grads: (*grads[:-1], -grads[-1]))
    with fresh_trials():
        assert not OF_TORCH_NPU["a sink inside the attention kernel"].passes(NPU)


def test_running_out_of_memory_is_no_verdict_on_a_kernel(monkeypatch):
    trial = OF_TORCH_NPU["the fused loss"]
    with fresh_trials():
        with monkeypatch.context() as patch:
            change(patch, trial.kernel, mock.Mock(side_effect=torch.OutOfMemoryError))
            with pytest.raises(torch.OutOfMemoryError):
                trial.passes(NPU)
        assert trial.passes(NPU)


def test_a_trial_bypasses_the_queue_that_a_refusal_would_stop(monkeypatch):
    trial, streams = OF_TORCH_NPU["the fused loss"], []

    def noting_the_stream(results):
        streams.append(torch.cuda.current_stream())
        return results

    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    change(monkeypatch, trial.kernel, noting_the_stream)
    with fresh_trials():
        assert trial.passes(NPU)
    assert streams
    assert torch.cuda.current_stream() not in streams


@pytest.mark.parametrize(
    "kernel", sorted({t.kernel for t in OF_TORCH_NPU.values()} - {"npu_fusion_attention"})
)
@pytest.mark.variations("npu_fusion_attention_v2", "npu_ring_attention_update")
def test_the_doctors_check_then_passes_on_the_older_form(monkeypatch, kernel):
    change(monkeypatch, kernel, doubled)
    with fresh_trials(), Calls() as calls:
        operators.CHECKS[OPERATOR_OF_KERNEL[kernel]]()
    assert kernel not in calls.npu


@pytest.mark.parametrize(
    ("version", "is_fused"), [("8.3.RC1", False), ("", False), ("8.5.0", True), ("10.0", True)]
)
def test_the_gemm_adds_in_fp32_from_cann_8_5(monkeypatch, version, is_fused):
    monkeypatch.setattr(npu, "cann_version", lambda: version)
    left, right = (torch.randn(8, 8).bfloat16() for _ in range(2))
    total = torch.zeros(8, 8, device=NPU)
    with fresh_trials(), Calls() as calls:
        main_grad.add_product_(total, left.to(NPU), right.to(NPU))
    assert calls.counts["aten::addmm_"] == is_fused
    is_exact = torch.allclose(total.cpu().double(), left.double() @ right.double(), atol=1e-5)
    assert is_exact == is_fused
