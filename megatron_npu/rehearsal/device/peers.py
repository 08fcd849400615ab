"""The other ranks, imagined: each holds what this rank holds, and is ready when this one is.

They stand where the emulator's HCCL would, so the process groups, their streams and their
temporary tensors are still torch_npu's own.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeProcessGroup
from torch.utils._pytree import tree_leaves

from megatron_npu.backends.redirect import assign
from megatron_npu.emulator.hccl import communicator, interface
from megatron_npu.ops.grouped_matmul import as_stack
from megatron_npu.patching.patcher import wrapped
from megatron_npu.rehearsal.device import values
from megatron_npu.rehearsal.device.recorder import Recorder
from megatron_npu.rehearsal.events import Collective, Transfer, Transfers, Work

# MC2's kernels, and the collective in each.
FUSED_COLLECTIVES = {
    "npu_all_gather_base_mm": "all_gather",
    "npu_mm_reduce_scatter_base": "reduce_scatter",
}
_HOST_BACKEND = "imagined"
_ROOT_INFO = b"imagined nowhere".ljust(4108, b"\0")  # by which a communicator's ranks meet


class Peers:
    """Answers this rank's collectives, and records them.

    Attributes:
        received_shape: what a neighbouring stage says when it is asked for its tensor's shape.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.received_shape: tuple[int, ...] = ()
        self._recorder = recorder
        self._group: dist.ProcessGroup | None = None
        self._transfers: list[Transfer] = []

    def install(self) -> None:
        """Have all process groups be made of imagined ranks. That cannot be undone."""
        _Communicator.peers = self
        interface.use_communicators_of(_Communicator)
        dist.Backend.register_backend(_HOST_BACKEND, _host_group, extended_api=True, devices="cpu")
        assign(
            dist,
            init_process_group=wrapped(dist.init_process_group, _init_process_group),
            new_group=wrapped(dist.new_group, _new_group),
        )

    @contextmanager
    def joining(self, name: str, given: dict[str, Any]) -> Iterator[None]:
        """Surround the call of one of c10d's operators, whose arguments are `given`."""
        self._group = group = dist.ProcessGroup.unbox(given["process_group"])
        first, second = (*given.values(),)[:2]
        if name in ("send", "recv_"):
            peer = _ranks_of(group)[given["dst" if name == "send" else "src"]]
            self._transfers += [Transfer(name == "send", peer, x.nbytes) for x in first]
        yield
        if name == "allgather_":
            for parts, own in zip(first, second, strict=True):
                stack = as_stack(parts)  # a thousand writes to one storage would nest too deeply
                for part in parts if stack is None else [stack]:
                    values.copy(part, own)
        elif name in ("_allgather_base_", "allgather_into_tensor_coalesced_"):
            for whole, own in zip(tree_leaves(first), tree_leaves(second), strict=True):
                values.copy(whole.view(group.size(), own.numel()), own.view(1, own.numel()))
        elif name == "recv_":
            self._receive(first[0])
        elif "alltoall" in name or "scatter" in name:
            for result in tree_leaves(first):
                values.forget(result)

    def _receive(self, tensor: Tensor) -> None:
        if tensor.dtype == torch.int64 and tensor.shape == (len(self.received_shape),):
            values.copy(tensor, torch.tensor(self.received_shape))
        else:
            values.forget(tensor)

    def collective(self, handle: int, name: str, sizes: tuple[int, ...]) -> None:
        """Record the collective that HCCL has been asked for on the stream of this handle."""
        assert self._group is not None
        stream, ranks = self._recorder.number_of(handle), _ranks_of(self._group)
        self._recorder.launch(Collective(stream, name, self._group.group_name, ranks, sizes))

    def start_transfers(self, handle: int) -> None:
        assert self._group is not None
        stream, transfers, self._transfers = self._recorder.number_of(handle), self._transfers, []
        self._recorder.launch(Transfers(stream, self._group.group_name, tuple(transfers)))

    def fuse(self, kernel: str, given: dict[str, Any], work: Work) -> None:
        """Record the collective of an MC2 kernel, whose ranks are neighbours."""
        name, count, x = FUSED_COLLECTIVES[kernel], given["world_size"], given["input"]
        size = x.nbytes * count if name == "all_gather" else len(x) * given["x2"][0].nbytes
        first = dist.get_rank() // count * count
        ranks, stream = tuple(range(first, first + count)), self._recorder.current_stream()
        self._recorder.launch(Collective(stream, name, kernel, ranks, (size,), fused_with=work))


@functools.cache
def _ranks_of(group: dist.ProcessGroup) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group))


class _Communicator(communicator.Communicator):
    peers: ClassVar[Peers]

    @staticmethod
    def own_address() -> str:
        return "nowhere"

    def _meet(self, root: str) -> None:
        """Imagined ranks are always there, and each is like this one."""
        self.members *= self.size

    def launch(
        self,
        stream: int,
        what: str,
        run: Callable[[communicator.Call], None],
        reads: Sequence[memoryview],
        writes: Sequence[memoryview],
    ) -> None:
        name = what.partition(" ")[0]
        if name == "all_to_all":
            sizes = tuple(max(len(a), len(b)) for a, b in zip(reads, writes, strict=True))
        else:
            sizes = (max(map(len, (*reads, *writes))),)
        self.peers.collective(stream, name, sizes)

    def launch_transfers(self, stream: int, transfers: Sequence[communicator.Transfer]) -> None:
        self.peers.start_transfers(stream)


class _Store(dist.Store):
    """A store in which whatever this rank waits for has been set."""

    def __init__(self) -> None:
        super().__init__()
        self._entries: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._entries[key] = value.encode() if isinstance(value, str) else value

    def get(self, key: str) -> bytes:
        return self._entries.get(key, _ROOT_INFO)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._entries for key in keys)

    def delete_key(self, key: str) -> bool:
        return self._entries.pop(key, None) is not None


_store = _Store()  # C++ holds no reference to its Python half


def _init_process_group(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    kwargs.pop("init_method", None)
    original(*args, **kwargs | {"store": _store})


def _new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("backend") == "gloo":
        kwargs["backend"] = _HOST_BACKEND
    return original(*args, **kwargs)


def _host_group(options: Any, backend_options: Any) -> FakeProcessGroup:
    return FakeProcessGroup._create_internal(options.group_rank, options.group_size)
