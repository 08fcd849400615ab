"""The emulated device behaves as a device."""

import copy

import pytest
import torch
import torch.distributed as dist

from tests.support import needs_emulator

pytestmark = [pytest.mark.npu, needs_emulator]


def test_the_wheel_is_the_real_one():
    import torch_npu

    assert torch_npu.__version__.startswith("2.13.0")
    assert torch_npu._C.__file__.endswith(".so")
    assert torch.npu.get_device_name() == "Ascend910B3"


def test_an_operator_with_no_reference_kernel_raises():
    with pytest.raises(NotImplementedError, match="no reference kernel for npu::npu_fast_gelu"):
        torch.ops.npu.npu_fast_gelu(torch.ones(4, device="npu"))


def test_operands_on_mixed_devices_are_refused():
    x = torch.ones(2, 4, device="npu")
    for other in ("cpu", "npu:1"):
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(2, 4, device=other)
    with pytest.raises(RuntimeError, match="'gamma' must be on npu:0"):
        torch.ops.npu.npu_rms_norm(x, torch.ones(4))
    assert (x * torch.tensor(3.0)).sum().item() == 24


def test_views_alias_and_outputs_grow():
    buffer, out = torch.zeros(6, device="npu"), torch.empty(0, device="npu")
    buffer[2:].view(2, 2).t()[0].add_(1)
    torch.mul(buffer, 2, out=out)
    assert copy.deepcopy(out).tolist() == [0, 0, 2, 0, 2, 0]


def test_random_numbers_follow_the_devices_generator_only():
    host_state = torch.get_rng_state()
    draws = []
    for seed in (1, 1, 2):
        torch.npu.manual_seed(seed)
        ones = torch.ones(64, device="npu")
        draws.append([torch.rand_like(ones).tolist(), torch.nn.functional.dropout(ones).tolist()])
    assert draws[0] == draws[1]
    assert all(a != b for a, b in zip(draws[0], draws[2], strict=True))
    assert torch.equal(torch.get_rng_state(), host_state)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: torch.tensor([1.0], dtype=torch.float64, device="npu"),
            "must not be torch.float64",
        ),
        (lambda: torch.ones(2, 3, device="npu").t(), "must be contiguous"),
        (lambda: torch.ones(2), "No backend type associated with device type cpu"),
    ],
)
def test_hccl_refuses_what_the_real_one_does(make, message):
    with pytest.raises(RuntimeError, match=message):
        dist.distributed_c10d.all_reduce(make())
