"""The emulated device behaves as a device."""

import copy

import pytest
import torch

from tests.skips import needs_emulator
from tests.support import check_against_fp64

pytestmark = [pytest.mark.npu, needs_emulator]


def test_the_wheel_is_the_real_one():
    import torch_npu

    assert torch_npu.__version__.startswith("2.13.0")
    assert torch_npu._C.__file__.endswith(".so")
    assert torch.npu.get_device_name() == "Ascend910B3"


def test_views_alias_and_outputs_grow():
    buffer, out = torch.zeros(6, device="npu"), torch.empty(0, device="npu")
    buffer[2:].view(2, 2).t()[0].add_(1)
    torch.mul(buffer, 2, out=out)
    assert copy.deepcopy(out).tolist() == [0, 0, 2, 0, 2, 0]


def test_a_gather_into_one_tensor_minds_only_the_sizes():
    gathered = torch.zeros(6, device="npu")
    torch.distributed.all_gather_into_tensor(gathered, torch.ones(2, 3, device="npu"))
    assert gathered.tolist() == [1] * 6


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


def test_a_convolution_has_its_gradients():
    def causal(x, weight, bias):
        return torch.nn.functional.conv1d(x, weight, bias, padding=3, groups=6)

    check_against_fp64(causal, causal, torch.randn(2, 6, 9), torch.randn(6, 1, 4), torch.randn(6))
