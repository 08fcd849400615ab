"""The two Adams that hold the main weights, against torch's, and what they take of the device."""

from unittest import mock

import pytest
import torch

from megatron_npu.errors import UnsupportedError
from megatron_npu.features.offload import blocks
from megatron_npu.features.offload.precision_aware import MAIN, PrecisionAwareAdam
from megatron_npu.features.offload.swapped import SwappedAdam
from megatron_npu.ops import remainders
from tests.harness import workload
from tests.harness.job import Job
from tests.support import DEVICE

pytestmark = pytest.mark.each_backend
HALF = Job(dtype="bfloat16", distributed_optimizer=True)
KEYWORDS = {"master_weights": True, "use_decoupled_grad": True, "lr": 0.1, "weight_decay": 0.1}


def test_a_weight_comes_back_from_its_remainder_exactly():
    bits = (torch.randn(1000) * 10 ** torch.randn(1000).mul(4)).view(torch.int32) & -65536
    lows = torch.tensor([0, 1, 0x1234, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    weights = (bits[:, None] | lows).view(torch.float32)
    rounded, lacking = remainders.split(weights.to(DEVICE))
    assert torch.equal(remainders.join(rounded.bfloat16(), lacking.short()).cpu(), weights)
    is_no_tie = lows != 0x8000
    assert torch.equal(rounded.cpu()[:, is_no_tie], weights.bfloat16().float()[:, is_no_tie])


@pytest.mark.parametrize("has_remainders", [False, True])
@pytest.mark.parametrize("kind", [PrecisionAwareAdam, SwappedAdam])
@mock.patch.multiple(blocks, BLOCK=400, SLICE=64)
def test_over_many_blocks_and_slices_it_is_torchs_adamw(kind, has_remainders):
    dtypes = {300: torch.bfloat16, 7: torch.bfloat16, 500: torch.bfloat16, 130: torch.float32}
    dtypes |= {64: torch.float16, 90: torch.bfloat16}
    params = [torch.randn(size).to(DEVICE, dtype) for size, dtype in dtypes.items()]
    exact = [param.cpu().double() for param in params]
    ours = kind(params, **KEYWORDS, store_param_remainders=has_remainders)
    theirs = torch.optim.AdamW(exact, lr=0.1, weight_decay=0.1)
    for _ in range(3):
        for param, twin in zip(params, exact, strict=True):
            twin.grad = torch.randn(len(twin)).double()
            param.decoupled_grad = twin.grad.to(DEVICE, torch.float32)
        ours.step(), theirs.step()
    for param, twin in zip(params, exact, strict=True):
        for name in ("exp_avg", "exp_avg_sq"):
            expected = theirs.state[twin][name].float()
            torch.testing.assert_close(ours.get_unscaled_state(param, name), expected)
        torch.testing.assert_close(ours.get_unscaled_state(param, MAIN), twin.float())
        torch.testing.assert_close(param.cpu(), twin.to(param.dtype))


def bytes_at_rest(job):
    with workload.layout(job):
        trainer = workload.Trainer(job)
        trainer.step(0)
        (member,) = trainer.optimizer.chained_optimizers
        params = list(trainer.models[0].parameters())
        held = [*params, *(param.main_grad for param in params), *member.get_parameters()]
        held += [x for state in member.optimizer.state.values() for x in state.values()]
        storages = {x.untyped_storage() for x in held if not x.is_cpu}
        return sum(map(len, storages)) / sum(param.numel() for param in params)


@pytest.mark.npu
@pytest.mark.parametrize(
    ("config", "optimizer", "expected"),
    [
        ({}, {}, 18),
        ({"swap_optimizer": True}, {}, 6),
        ({"swap_optimizer": True, "reuse_fp32_param": True}, {}, 6),
        ({"reuse_fp32_param": True}, {}, 16),
        ({}, {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.bfloat16}, 12),
    ],
)
def test_the_bytes_for_each_parameter(config, optimizer, expected):
    optimizer = optimizer and optimizer | {"use_precision_aware_optimizer": True}
    job = HALF.but(config=config, optimizer=optimizer)
    assert bytes_at_rest(job) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("option", ["swap_optimizer", "reuse_fp32_param"])
def test_where_a_flag_cannot_apply_it_says_what_it_does_not_save(notices, option):
    workload.train(HALF.but(distributed_optimizer=False, steps=1, config={option: True}))
    assert any("needs --use-distributed-optimizer. So it does not save" in x for x in notices())


def test_state_that_would_need_a_scale_is_refused():
    optimizer = {"use_precision_aware_optimizer": True, "exp_avg_dtype": torch.float16}
    with pytest.raises(UnsupportedError, match="moments in fp32 or bf16"):
        workload.train(HALF.but(optimizer=optimizer))


@pytest.mark.parametrize("option", ["swap_optimizer", "reuse_fp32_param"])
def test_weights_that_are_replaced_after_a_step_are_the_ones_that_go_on(option):
    job = HALF.but(config={option: True})
    with workload.layout(job):
        trainer = workload.Trainer(job)
        trainer.step(0)
        weight = next(trainer.models[0].parameters())
        weight.data.fill_(0.25)
        trainer.optimizer.reload_model_params()
        main = trainer.optimizer.chained_optimizers[0]._get_main_param_and_optimizer_states(weight)
        assert (main["param"] == 0.25).all()
