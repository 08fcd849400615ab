"""Backend "hccl": gloo, reached through host aliases of device tensors, with HCCL's limits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from megatron_npu.backends.redirect import assign
from megatron_npu.emulator.faults import LINKS, Link, before_collective
from megatron_npu.emulator.kernels.mc2 import COMMUNICATORS
from megatron_npu.emulator.kernels.registration import host

_SCATTERABLE = {
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32),
}
# Ascend's tables list fewer still for all_gather and all_to_all, but torch_npu's own object
# collectives gather int64 and uint8, and Ascend's MoE recipes exchange bf16.
_COMMON = _SCATTERABLE | {torch.bool, torch.uint8}
_SENDABLE = _COMMON | {torch.float64}
_BITWISE = [op.value for op in (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR)]

_library = torch.library.Library("c10d", "IMPL")


def install() -> None:
    """Register the backend "hccl", and route every collective on NPU tensors through it."""
    dist.Backend.register_backend("hccl", _create_backend, extended_api=True, devices=["npu"])
    # torch_npu calls these on the backend itself, past the dispatcher.
    gloo: Any = dist.ProcessGroupGloo
    assign(
        gloo,
        allgather=_taking_npu_tensors(gloo.allgather),
        batch_isend_irecv=_batch_isend_irecv,
        get_hccl_comm_name=_get_hccl_comm_name,
    )
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::"):
            op = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            if any(argument.name == "process_group" for argument in op._schema.arguments):
                _library.impl(op, functools.partial(_collective, op), "PrivateUse1")


def _create_backend(options: Any, hccl_options: Any) -> Any:
    link = Link(options)
    LINKS[link.gloo] = link
    return link.gloo


def _connected(backend: Any) -> Any:
    return LINKS[backend].gloo if backend in LINKS else backend


def _taking_npu_tensors(method: Callable[..., Any]) -> Callable[..., Any]:
    def to_host(tensor: Tensor) -> Tensor:
        return tensor if tensor.is_cpu else _checked(method.__name__, "tensor", _COMMON, tensor)

    return lambda backend, *args: method(_connected(backend), *tree_map_only(Tensor, to_host, args))


def _get_hccl_comm_name(backend: Any, rank: int) -> str:
    name = f"hccl-{id(backend)}"
    COMMUNICATORS[name] = LINKS[backend]
    return name


def _collective(op: torch._ops.OpOverload, *args: Any) -> Any:
    """Run one of c10d's operators over gloo, after refusing what HCCL would refuse."""
    name = op._schema.name.removeprefix("c10d::").strip("_")
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
    dtypes = _SENDABLE if name in ("broadcast", "scatter", "send", "recv") else _COMMON
    if "reduce_scatter" in name:
        dtypes = _SCATTERABLE
    if name == "recv_any_source":
        raise RuntimeError("HCCL cannot receive from any source; name the sender.")
    if "reduce_op" in given and given["reduce_op"].op() in _BITWISE:
        raise RuntimeError(f"HCCL {name}: 'op' must not be a bitwise reduction.")
    on_host = {
        argument: tree_map_only(Tensor, functools.partial(_checked, name, argument, dtypes), value)
        for argument, value in given.items()
    }
    if name in ("allgather_base", "reduce_scatter_base"):  # HCCL minds only their sizes
        on_host = tree_map_only(Tensor, torch.flatten, on_host)
    before_collective(next(x for x in tree_leaves(args) if isinstance(x, Tensor)))
    backend = dist.ProcessGroup.unbox(given["process_group"])._get_backend(torch.device("npu"))
    on_host["process_group"] = LINKS[backend].host_group.boxed()
    result = op(*on_host.values())
    # Operators that return their outputs with the work must return the device's tensors.
    return (args[0], result[1]) if isinstance(result, tuple) else result


def _checked(collective: str, argument: str, dtypes: set[torch.dtype], tensor: Tensor) -> Tensor:
    limits = {
        f"be on an NPU, not on {tensor.device}": tensor.device.type == "npu",
        "be contiguous": tensor.is_contiguous(),
        f"not be {tensor.dtype}": tensor.dtype in dtypes or collective == "barrier",
        "have a dimension": tensor.dim() > 0 or "alltoall" not in collective,
    }
    for limit, is_met in limits.items():
        if not is_met:
            raise RuntimeError(f"HCCL {collective}: '{argument}' must {limit}.")
    return host(tensor)


class _Batch(dist.Work):
    """Before CANN 9 a batch of sends and receives has one work."""

    def __init__(self, works: list[dist.Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: object = None) -> bool:
        while self._works:
            self._works.pop().wait()
        return True


def _batch_isend_irecv(
    backend: Any, kinds: Sequence[str], tensors: Sequence[Tensor], peers: Sequence[int]
) -> _Batch:
    if len(set(zip(kinds, peers, strict=True))) < len(kinds):
        raise RuntimeError("A batch of HCCL's takes one send to a rank, and one receive from it.")
    works, backend = [], _connected(backend)
    before_collective(tensors[0])
    for kind, tensor, peer in zip(kinds, tensors, peers, strict=True):
        start = backend.send if kind == "isend" else backend.recv
        works.append(start([_checked(kind, "tensor", _SENDABLE, tensor)], peer, 0))
    return _Batch(works)
