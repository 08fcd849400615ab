"""Check the collectives that Megatron uses, on operands that every rank knows in full."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_npu.diagnostics.doctor.accuracy import error_of, in_each_dtype
from megatron_npu.diagnostics.doctor.findings import WrongResultError
from megatron_npu.diagnostics.doctor.team import COLLECTIVE_TIMEOUT
from megatron_npu.ops.matmul_collectives import all_gather_matmul, matmul_reduce_scatter

_DTYPES = (torch.float32, torch.bfloat16, torch.int64)
_WIDTH = 256
# A collective takes every rank's operand, [ranks, ranks, width], and this rank's number. It returns
# what the device gave, and what it should have.
Collective = Callable[[Tensor, int], tuple[Tensor, Tensor]]


def _all_reduce(operands: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    own = operands[rank].cuda().clone()
    dist.all_reduce(own)
    return own, operands.sum(0)


def _broadcast(operands: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    own = operands[rank].cuda().clone()
    dist.broadcast(own, len(operands) - 1)
    return own, operands[-1]


def _all_gather(operands: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    gathered = torch.empty_like(operands[0].flatten()).cuda()
    dist.all_gather_into_tensor(gathered, operands[rank, 0].cuda())
    return gathered, operands[:, 0].flatten()


def _reduce_scatter(operands: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    share = torch.empty_like(operands[0, 0]).cuda()
    dist.reduce_scatter_tensor(share, operands[rank].flatten().cuda())
    return share, operands[:, rank].sum(0)


def _all_to_all(operands: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    received = torch.empty_like(operands[0]).cuda()
    dist.all_to_all_single(received, operands[rank].cuda())
    return received, operands[:, rank]


def _send_recv(operands: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    size = len(operands)
    received = torch.empty_like(operands[0]).cuda()
    send = dist.P2POp(dist.isend, operands[rank].cuda(), (rank + 1) % size)
    receive = dist.P2POp(dist.irecv, received, (rank - 1) % size)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
    return received, operands[rank - 1]


def _check(collective: Collective, dtypes: tuple[torch.dtype, ...] = _DTYPES) -> str:
    size = dist.get_world_size()
    generator = torch.Generator().manual_seed(0)
    # Sparse enough for every sum to be exact in bf16.
    operands = torch.rand(size, size, _WIDTH, generator=generator) < min(0.5, 64 / size)
    names = [str(dtype).removeprefix("torch.") for dtype in dtypes]
    wrong = []
    for dtype, name in zip(dtypes, names, strict=True):  # all of them, to stay in step
        actual, expected = collective(operands.to(dtype), dist.get_rank())
        if not torch.equal(actual.cpu(), expected):
            wrong.append(name)
    if wrong:
        raise WrongResultError(f"wrong values in {', '.join(wrong)}")
    return f"exact in {', '.join(names)}"


def _gloo() -> str:
    """Megatron also makes gloo groups, which choose their network interface by themselves."""
    group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
    ranks = torch.ones(1)
    dist.all_reduce(ranks, group=group)
    if ranks.item() != dist.get_world_size():
        raise WrongResultError(f"a sum over the ranks gave {ranks.item()}")
    return "the ranks' hosts reach each other"


CHECKS: dict[str, Callable[[], str]] = {
    "all_reduce": partial(_check, _all_reduce, (*_DTYPES, torch.float64)),
    "broadcast": partial(_check, _broadcast),
    "all_gather": partial(_check, _all_gather),
    "reduce_scatter": partial(_check, _reduce_scatter),
    "all_to_all": partial(_check, _all_to_all),
    "send_recv": partial(_check, _send_recv),
    "gloo": _gloo,
}


def _mc2() -> str:
    """Check both fused GEMM-collectives between neighbouring ranks.

    Each is the other's backward pass, so the gradients need no check of their own.
    """
    pair, _ = dist.new_subgroups(2, timeout=COLLECTIVE_TIMEOUT)
    rank = dist.get_rank(pair)
    results = {}
    for dtype in (torch.float16, torch.bfloat16):  # every call before any verdict, to stay in step
        torch.manual_seed(0)
        x, weight = torch.randn(2, 128, 512).to(dtype), torch.randn(2, 512, 256).to(dtype)
        own = x[rank].cuda(), weight[rank].cuda(), pair
        x, weight = x.double(), weight.double()
        results[dtype] = {
            "all-gather and GEMM": (all_gather_matmul(*own)[0], x.flatten(0, 1) @ weight[rank]),
            "GEMM and reduce-scatter": (
                matmul_reduce_scatter(*own),
                (x @ weight).sum(0).chunk(2)[rank],
            ),
        }

    def errors(dtype: torch.dtype) -> Iterator[float]:
        return (error_of(what, *pair, dtype) for what, pair in results[dtype].items())

    return in_each_dtype(errors, results)


# The fused operators that need a pair of ranks, by their names in the registry.
OPERATOR_CHECKS: dict[str, Callable[[], str]] = {"mc2": _mc2}
