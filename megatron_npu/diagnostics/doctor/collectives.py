"""The collectives that Megatron uses. Every rank can work out what each must give."""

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
    dist.all_reduce(own := operands[rank].cuda().clone())
    return own, operands.sum(0)


def _broadcast(operands: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    dist.broadcast(own := operands[rank].cuda().clone(), len(operands) - 1)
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
    size, received = len(operands), torch.empty_like(operands[0]).cuda()
    send = dist.P2POp(dist.isend, operands[rank].cuda(), (rank + 1) % size)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, received, (rank - 1) % size)]):
        work.wait()
    return received, operands[rank - 1]


def _check(collective: Collective, dtypes: tuple[torch.dtype, ...] = _DTYPES) -> str:
    size, generator = dist.get_world_size(), torch.Generator().manual_seed(0)
    # Sparse enough for every sum to be exact in bf16.
    operands = torch.rand(size, size, _WIDTH, generator=generator) < min(0.5, 64 / size)
    names, wrong = [str(dtype).removeprefix("torch.") for dtype in dtypes], []
    for dtype, name in zip(dtypes, names, strict=True):  # all of them, to stay in step
        actual, expected = collective(operands.to(dtype), dist.get_rank())
        if not torch.equal(actual.cpu(), expected):
            wrong.append(name)
    if wrong:
        raise WrongResultError(f"wrong values in {', '.join(wrong)}")
    return f"exact in {', '.join(names)}"


CHECKS: dict[str, Callable[[], str]] = {
    "all_reduce": partial(_check, _all_reduce, (*_DTYPES, torch.float64)),
    "broadcast": partial(_check, _broadcast),
    "all_gather": partial(_check, _all_gather),
    "reduce_scatter": partial(_check, _reduce_scatter),
    "all_to_all": partial(_check, _all_to_all),
    "send_recv": partial(_check, _send_recv),
}


def _mc2() -> str:
    """Between neighbouring ranks. Each of the two operators is the other's backward."""
    pair, _ = dist.new_subgroups(2, timeout=COLLECTIVE_TIMEOUT)
    rank, results = dist.get_rank(pair), {}
    for dtype in (torch.float16, torch.bfloat16):  # every call before any verdict, to stay in step
        torch.manual_seed(0)
        x, weight = torch.randn(2, 128, 512).to(dtype), torch.randn(2, 512, 256).to(dtype)
        own = x[rank].cuda(), weight[rank].cuda(), pair
        x, weight = x.double(), weight.double()
        results[dtype] = {
            "gather and product": (all_gather_matmul(*own)[0], x.flatten(0, 1) @ weight[rank]),
            "product and scatter": (
                matmul_reduce_scatter(*own),
                (x @ weight).sum(0).chunk(2)[rank],
            ),
        }

    def errors(dtype: torch.dtype) -> Iterator[float]:
        return (error_of(what, *pair, dtype) for what, pair in results[dtype].items())

    return in_each_dtype(errors, results)


# The fused operators that need a pair of ranks, by their names in the registry.
OPERATOR_CHECKS: dict[str, Callable[[], str]] = {"mc2": _mc2}
