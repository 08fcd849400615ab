"""The stand-ins for apex compute, each against PyTorch's own."""

import copy

import pytest
import torch

from megatron_npu.errors import UnsupportedError
from megatron_npu.stubs import weight_gradient
from megatron_npu.stubs.adam import FusedAdam
from megatron_npu.stubs.multi_tensor import multi_tensor_l2norm, multi_tensor_scale
from tests.support import DEVICE, Calls, assert_close

pytestmark = pytest.mark.each_backend
SETTINGS = {"lr": 0.05, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.3}


def twin_parameters():
    exact = [
        torch.randn(shape, dtype=torch.float64).requires_grad_() for shape in [(5, 7), (0,), (33,)]
    ]
    return [x.detach().float().to(DEVICE).requires_grad_() for x in exact], exact


def step_both(optimizer, reference, ours, exact, steps=3):
    for _ in range(steps):
        for mine, theirs in zip(ours, exact, strict=True):
            theirs.grad = torch.randn_like(theirs)
            mine.grad = theirs.grad.float().to(DEVICE)
        optimizer.step(), reference.step()
    for mine, theirs in zip(ours, exact, strict=True):
        assert_close(mine, theirs)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("adam_w_mode", "kind"), [(True, torch.optim.AdamW), (False, torch.optim.Adam)]
)
def test_adam(adam_w_mode, kind, fused):
    ours, exact = twin_parameters()
    optimizer = FusedAdam(ours, adam_w_mode=adam_w_mode, **SETTINGS)
    optimizer.use_fused_kernel = fused
    with Calls() as calls:
        step_both(optimizer, kind(exact, **SETTINGS), ours, exact)
    assert calls.counts["aten::_fused_adamw_"] == 3 * fused


def test_adam_saves_the_step_per_group_and_resumes():
    ours, exact = twin_parameters()
    first, reference = FusedAdam(ours, **SETTINGS), torch.optim.AdamW(exact, **SETTINGS)
    step_both(first, reference, ours, exact)
    state = copy.deepcopy(first.state_dict())
    assert state["param_groups"][0]["step"] == 3
    assert set(state["state"][0]) == {"exp_avg", "exp_avg_sq"}
    second = FusedAdam(ours)
    second.load_state_dict(state)
    step_both(second, reference, ours, exact)


def test_adam_resumes_from_the_state_of_torchs():
    ours, exact = twin_parameters()
    reference = torch.optim.AdamW(exact, **SETTINGS)
    step_both(FusedAdam(ours, **SETTINGS), reference, ours, exact)
    optimizer = FusedAdam(ours)
    optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
    step_both(optimizer, reference, ours, exact)


def test_adam_refuses_what_it_lacks():
    with pytest.raises(UnsupportedError, match="master_weights"):
        FusedAdam(twin_parameters()[0], master_weights=True, capturable=False)


def test_multi_tensor_norm_does_not_wait_for_the_device():
    tensors = [torch.randn(40, 3).bfloat16(), torch.randn(7).bfloat16()]
    on_device, flag = [x.to(DEVICE) for x in tensors], torch.zeros(1, device=DEVICE)
    with Calls() as calls:
        total, each = multi_tensor_l2norm(0, flag, [on_device], True)
    assert not calls.counts["aten::_local_scalar_dense"]
    assert_close(total, torch.cat([x.flatten() for x in tensors]).double().norm()[None])
    assert_close(each, torch.stack([x.double().norm() for x in tensors]))
    assert multi_tensor_l2norm(0, flag, [[]], False)[0].tolist() == [0]


def test_multi_tensor_scale_in_place_and_across_dtypes():
    sources = [torch.arange(4.0, device=DEVICE)]
    halves = [torch.empty(4, dtype=torch.bfloat16, device=DEVICE)]
    multi_tensor_scale(0, None, [sources, halves], 2.0)
    multi_tensor_scale(0, None, [sources, sources], 0.5)
    assert (halves[0].tolist(), sources[0].tolist()) == ([0, 2, 4, 6], [0, 0.5, 1, 1.5])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weight_gradient_accumulates(dtype):
    x, grad, before = (
        torch.randn(6, 2, 8).to(dtype),
        torch.randn(6, 2, 5).to(dtype),
        torch.randn(5, 8),
    )
    main_grad = before.to(DEVICE, copy=True)
    weight_gradient.wgrad_gemm_accum_fp32(x.to(DEVICE), grad.to(DEVICE), main_grad)
    assert_close(main_grad, before + torch.einsum("sbo,sbi->oi", grad.double(), x.double()), dtype)
