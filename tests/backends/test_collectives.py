"""Reductions that HCCL lacks give the right value, in the caller's tensor."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from tests.skips import not_on_cuda

pytestmark = pytest.mark.each_backend
NOW = 1798203223.123456  # fp32 would round this timestamp to 128 seconds


def reduce_timestamps(op, async_op):
    mine = torch.tensor([NOW + dist.get_rank(), -1.0], dtype=torch.float64, device="cuda")
    work = dist.all_reduce(mine, op=getattr(ReduceOp, op), async_op=async_op)
    assert work.wait() if async_op else work is None
    return mine.tolist()


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("MIN", [NOW, -1]),
        ("MAX", [NOW + 1, -1]),
        ("SUM", [2 * NOW + 1, -2]),
        ("AVG", [NOW + 0.5, -1]),
    ],
)
def test_fp64_all_reduce_keeps_every_bit(ranks, op, expected, async_op):
    assert ranks(2).call_all(reduce_timestamps, op, async_op) == [expected, expected]


def other_reductions():
    rank = dist.get_rank()
    root = torch.tensor(NOW + rank, dtype=torch.float64, device="cuda")
    dist.reduce(root, dst=1, op=ReduceOp.MIN)
    both = torch.tensor([NOW, rank], dtype=torch.float64, device="cuda")
    share = torch.tensor([0.0], dtype=torch.float64, device="cuda")
    dist.reduce_scatter_tensor(share, both)
    count = torch.zeros(1, dtype=torch.uint8, device="cuda")
    dist.reduce_scatter_tensor(count, torch.tensor([1, 2 + rank], dtype=torch.uint8, device="cuda"))
    bits = torch.tensor([0b0110 << rank], device="cuda")
    dist.all_reduce(bits, op=ReduceOp.BXOR)
    return root.item(), share.item(), count.item(), bits.item()


@not_on_cuda
def test_reduce_reduce_scatter_and_bitwise_operators(ranks):
    first, second = ranks(2).call_all(other_reductions)
    assert first[1:] == (2 * NOW, 2, 0b1010)
    assert second == (NOW, 1, 5, 0b1010)


def test_collectives_still_compile():
    def reduced(x):
        dist.all_reduce(x)
        return x + 1

    compiled = torch.compile(reduced, backend="eager", fullgraph=True)
    assert compiled(torch.ones(2, device="cuda")).tolist() == [2, 2]
