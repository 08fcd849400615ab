import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_npu.ops.grouped_matmul import as_stack, grouped_linear, grouped_matmul
from megatron_npu.ops.groups import Groups
from megatron_npu.ops.permutation import Permutation
from tests.support import DEVICE, FLOATS, ON_NPU, Calls, check_against_fp64

pytestmark = pytest.mark.each_backend
GROUPED = ["npu_grouped_matmul"]


def check_linear(sizes, dtype, take_apart=torch.Tensor.unbind, kernels=GROUPED):
    groups = Groups(torch.tensor(sizes, device=DEVICE))
    check_against_fp64(
        lambda x, stack: grouped_linear(x, take_apart(stack), groups),
        lambda x, stack: torch.cat([a @ w.T for a, w in zip(x.split(sizes), stack, strict=True)]),
        torch.randn(sum(sizes), 16).to(dtype),
        torch.randn(len(sizes), 8, 16).to(dtype),
        kernels=kernels if sum(sizes) else (),
    )


def copies(stack):
    return [weight.clone() for weight in stack]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("take_apart", [torch.Tensor.unbind, copies])
@pytest.mark.parametrize("sizes", [[3, 0, 5, 0], [7], [0, 0]], ids=str)
def test_grouped_linear(sizes, take_apart, dtype):
    is_refused = take_apart is copies and dtype == torch.float32 and len(sizes) > 1
    check_linear(sizes, dtype, take_apart, () if is_refused else GROUPED)


def test_256_weights_take_the_kernel_only_as_one_block(notices):
    check_linear([1, 0] * 128, torch.bfloat16)
    check_linear([1, 0] * 128, torch.bfloat16, copies, kernels=())
    assert any("128 apart" in notice for notice in notices()) == ON_NPU


def test_grouped_matmul():
    groups = Groups(torch.tensor([2, 0, 3], device=DEVICE))
    check_against_fp64(
        lambda x, stack: grouped_matmul(x, stack, groups),
        lambda x, stack: torch.cat([x[:2] @ stack[0], x[2:] @ stack[2]]),
        torch.randn(5, 16),
        torch.randn(3, 16, 8),
        kernels=GROUPED,
    )


def test_only_neighbours_in_one_storage_are_a_stack():
    block = torch.arange(24.0, device=DEVICE).view(4, 2, 3)
    assert torch.equal(as_stack(block[1:].unbind()), block[1:])
    for tensors in (block[::2].unbind(), block.unbind()[::-1], block.mT.unbind(), copies(block)):
        assert as_stack(tensors) is None


@given(st.lists(st.integers(0, 3), min_size=1, max_size=6))
def test_each_row_knows_its_group(sizes):
    rows = Groups(torch.tensor(sizes, device=DEVICE)).index_of_rows(sum(sizes))
    assert rows.tolist() == [group for group, size in enumerate(sizes) for _ in range(size)]


@pytest.mark.parametrize(
    ("dtype", "kept", "fused"),
    [(torch.bfloat16, None, True), (torch.bfloat16, 7, False), (torch.float32, None, False)],
)
@pytest.mark.parametrize("choices", [1, 3])
def test_tokens_are_sorted_by_key_and_summed_back(dtype, kept, fused, choices):
    keys = torch.randint(4, (10, choices))
    order = sorted(range(keys.numel()), key=keys.flatten().tolist().__getitem__)[:kept]
    one_hot = torch.eye(10).double()[[copy // choices for copy in order]]
    permutation = Permutation(keys.to(DEVICE), torch.ones(1, dtype=dtype, device=DEVICE), kept)
    kernels = ["npu_moe_token_permute", "npu_moe_token_unpermute"] if fused else []
    x, rows = torch.randn(10, 8).to(dtype), torch.randn(len(order), 8).to(dtype)
    check_against_fp64(permutation.permute, lambda x: one_hot @ x, x, kernels=kernels)
    check_against_fp64(permutation.unpermute, lambda r: one_hot.T @ r, rows, kernels=kernels[1:])
    with Calls() as calls:
        values = permutation.permute_choices(torch.arange(keys.numel()).view_as(keys).to(DEVICE))
    assert (values.tolist(), calls.npu) == (order, set())
