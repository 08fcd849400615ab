"""HCCL's C functions: each reads its arguments, and queues its work on the caller's stream."""

import ctypes
import threading
import uuid
from collections.abc import Callable, Sequence

import torch

from megatron_npu.emulator import faults
from megatron_npu.emulator.hccl import collectives
from megatron_npu.emulator.hccl.collectives import Reduction, split
from megatron_npu.emulator.hccl.communicator import (
    COMMUNICATORS,
    OBSERVERS,
    Call,
    Communicator,
    Transfer,
)
from megatron_npu.emulator.runtime import Address, Count, DeviceError, Number, implements, memory_at
from megatron_npu.emulator.source import source_line

_DTYPES = {
    0: torch.int8,
    1: torch.int16,
    2: torch.int32,
    3: torch.float16,
    4: torch.float32,
    5: torch.int64,
    7: torch.uint8,
    10: torch.float64,
    11: torch.bfloat16,
}
_OPERATORS: list[tuple[str, Callable[..., torch.Tensor]]] = [
    ("sum", torch.add),
    ("product", torch.mul),
    ("max", torch.maximum),
    ("min", torch.minimum),
]


class _Config(ctypes.Structure):
    """The start of HcclCommConfig."""

    _fields_ = (
        ("header", ctypes.c_char * 24),
        ("buffer_megabytes", ctypes.c_uint32),
        ("is_deterministic", ctypes.c_uint32),
        ("name", ctypes.c_char * 128),
        ("label", ctypes.c_char * 128),  # the `group_name` of a group's options
    )


class _Item(ctypes.Structure):
    """HcclSendRecvItem."""

    _fields_ = (
        ("is_receive", ctypes.c_uint32),
        ("address", ctypes.c_size_t),
        ("count", ctypes.c_uint64),
        ("dtype", ctypes.c_uint32),
        ("peer", ctypes.c_uint32),
    )


class _Group(threading.local):
    """The sends and receives since HcclGroupStart, by communicator and stream."""

    def __init__(self) -> None:
        self.depth = 0
        self.transfers: dict[tuple[int, int], list[Transfer]] = {}


_group = _Group()
_kind = Communicator


def _elements(address: int, count: int, dtype: int, skipped: int = 0) -> memoryview:
    size = _DTYPES[dtype].itemsize
    return memory_at(address + skipped * size, count * size)


def _amount(count: int, dtype: int) -> str:
    return f"{count} {str(_DTYPES[dtype]).removeprefix('torch.')}"


def _reduction(operator: int, dtype: int) -> tuple[str, Reduction]:
    name, combine = _OPERATORS[operator]
    return name, Reduction(combine, _DTYPES[dtype])


def _refuse_float64(name: str, dtype: int) -> None:
    """Ascend's tables list fewer dtypes still, but its own code passes those."""
    if _DTYPES[dtype] == torch.float64:
        raise DeviceError(f"HCCL {name}: the tensors must not be torch.float64.")


def _write_text(address: int, text: str) -> None:
    ctypes.memmove(address, text.encode() + b"\0", len(text) + 1)


def _launch(
    group: Communicator,
    stream: int,
    what: str,
    run: Callable[[Call], None],
    reads: Sequence[memoryview],
    writes: Sequence[memoryview],
) -> None:
    faults.before_collective(group, [*reads, *writes])
    group.launch(stream, what, run, reads, writes)


def use_communicators_of(kind: type[Communicator]) -> None:
    """Have HCCL make its communicators of this class from now on."""
    global _kind
    _kind = kind


@implements("HcclGetRootInfo")
def _get_root_info(info: Address) -> None:
    _write_text(info, f"hccl-{uuid.uuid4().hex} {_kind.own_address()}")


@implements("HcclCommInitRootInfoConfig")
def _create(size: Number, info: Address, rank: Number, config: Address, handle: Address) -> None:
    name, root = ctypes.string_at(info).decode().split()
    given = _Config.from_address(config)
    label = given.label.decode(errors="replace")
    communicator = _kind(name, root, rank, size, given.buffer_megabytes, label)
    ctypes.c_size_t.from_address(handle).value = communicator.handle


@implements("HcclGetCommName")
def _get_name(handle: Address, name: Address) -> None:
    _write_text(name, COMMUNICATORS[handle].name)


@implements("HcclCommResume")
def _resume(handle: Address) -> None:
    COMMUNICATORS[handle].resume()


@implements("HcclAllReduce")
def _all_reduce(
    source: Address,
    target: Address,
    count: Count,
    dtype: Number,
    operator: Number,
    handle: Address,
    stream: Address,
) -> None:
    group, (name, reduction) = COMMUNICATORS[handle], _reduction(operator, dtype)
    sent, result = _elements(source, count, dtype), _elements(target, count, dtype)

    def run(call: Call) -> None:
        collectives.all_reduce(group, call, sent, result, reduction)

    _launch(group, stream, f"all_reduce ({name}) of {_amount(count, dtype)}", run, [sent], [result])


@implements("HcclReduce")
def _reduce(
    source: Address,
    target: Address,
    count: Count,
    dtype: Number,
    operator: Number,
    root: Number,
    handle: Address,
    stream: Address,
) -> None:
    group, (name, reduction) = COMMUNICATORS[handle], _reduction(operator, dtype)
    sent, result = _elements(source, count, dtype), _elements(target, count, dtype)

    def run(call: Call) -> None:
        collectives.reduce(group, call, sent, result, reduction, root)

    what = f"reduce ({name}) of {_amount(count, dtype)} to rank {group.global_ranks[root]}"
    _launch(group, stream, what, run, [sent], [result] if group.rank == root else [])


@implements("HcclReduceScatter")
def _reduce_scatter(
    source: Address,
    target: Address,
    count: Count,
    dtype: Number,
    operator: Number,
    handle: Address,
    stream: Address,
) -> None:
    group, (name, reduction) = COMMUNICATORS[handle], _reduction(operator, dtype)
    sent, result = _elements(source, count * group.size, dtype), _elements(target, count, dtype)

    def run(call: Call) -> None:
        collectives.reduce_scatter(group, call, sent, result, reduction)

    what = f"reduce_scatter ({name}) of {_amount(count * group.size, dtype)}"
    _launch(group, stream, what, run, [sent], [result])


@implements("HcclAllGather")
def _all_gather(
    source: Address, target: Address, count: Count, dtype: Number, handle: Address, stream: Address
) -> None:
    _refuse_float64("all_gather", dtype)
    group = COMMUNICATORS[handle]
    sent, result = _elements(source, count, dtype), _elements(target, count * group.size, dtype)

    def run(call: Call) -> None:
        collectives.all_gather(group, call, sent, result)

    _launch(group, stream, f"all_gather of {_amount(count, dtype)}", run, [sent], [result])


@implements("HcclBroadcast")
def _broadcast(
    buffer: Address, count: Count, dtype: Number, root: Number, handle: Address, stream: Address
) -> None:
    group, memory = COMMUNICATORS[handle], _elements(buffer, count, dtype)

    def run(call: Call) -> None:
        collectives.scatter(group, call, [memory] * group.size, memory, root)

    what = f"broadcast of {_amount(count, dtype)} from rank {group.global_ranks[root]}"
    reads, writes = ([memory], []) if group.rank == root else ([], [memory])
    _launch(group, stream, what, run, reads, writes)


@implements("HcclScatter")
def _scatter(
    source: Address,
    target: Address,
    count: Count,
    dtype: Number,
    root: Number,
    handle: Address,
    stream: Address,
) -> None:
    group, result = COMMUNICATORS[handle], _elements(target, count, dtype)
    sent = _elements(source, count * group.size if group.rank == root else 0, dtype)

    def run(call: Call) -> None:
        collectives.scatter(group, call, split(sent, group.size), result, root)

    what = f"scatter of {_amount(count, dtype)} from rank {group.global_ranks[root]}"
    _launch(group, stream, what, run, [sent], [result])


@implements("HcclAlltoAll")
def _all_to_all(
    source: Address,
    count: Count,
    dtype: Number,
    target: Address,
    target_count: Count,
    target_dtype: Number,
    handle: Address,
    stream: Address,
) -> None:
    group = COMMUNICATORS[handle]
    sent = split(_elements(source, count * group.size, dtype), group.size)
    wanted = split(_elements(target, target_count * group.size, target_dtype), group.size)
    _launch_all_to_all(group, stream, dtype, sent, wanted)


@implements("HcclAlltoAllV")
def _all_to_all_uneven(
    source: Address,
    counts: Address,
    offsets: Address,
    dtype: Number,
    target: Address,
    target_counts: Address,
    target_offsets: Address,
    target_dtype: Number,
    handle: Address,
    stream: Address,
) -> None:
    group = COMMUNICATORS[handle]

    def parts(address: int, counts: int, offsets: int, dtype: int) -> list[memoryview]:
        arrays = (memory_at(array, 8 * group.size).cast("Q") for array in (counts, offsets))
        return [_elements(address, n, dtype, start) for n, start in zip(*arrays, strict=True)]

    sent = parts(source, counts, offsets, dtype)
    wanted = parts(target, target_counts, target_offsets, target_dtype)
    _launch_all_to_all(group, stream, dtype, sent, wanted)


def _launch_all_to_all(
    group: Communicator, stream: int, dtype: int, sent: list[memoryview], wanted: list[memoryview]
) -> None:
    _refuse_float64("all_to_all", dtype)

    def run(call: Call) -> None:
        collectives.all_to_all(group, call, sent, wanted)

    _launch(
        group, stream, f"all_to_all of {_DTYPES[dtype]}".replace("torch.", ""), run, sent, wanted
    )


@implements("HcclSend")
def _send(
    buffer: Address, count: Count, dtype: Number, peer: Number, handle: Address, stream: Address
) -> None:
    _transfer(handle, stream, [_Item(False, buffer, count, dtype, peer)])


@implements("HcclRecv")
def _receive(
    buffer: Address, count: Count, dtype: Number, peer: Number, handle: Address, stream: Address
) -> None:
    _transfer(handle, stream, [_Item(True, buffer, count, dtype, peer)])


@implements("HcclBatchSendRecv")
def _batch(array: Address, length: Number, handle: Address, stream: Address) -> None:
    items = list((_Item * length).from_address(array))
    if len({(item.is_receive, item.peer) for item in items}) < length:
        raise DeviceError("A batch of HCCL's takes one send to a rank, and one receive from it.")
    _transfer(handle, stream, items)


def _transfer(handle: int, stream: int, items: Sequence[_Item]) -> None:
    group = COMMUNICATORS[handle]
    memories = [_elements(item.address, item.count, item.dtype) for item in items]
    faults.before_collective(group, memories)
    for item, memory in zip(items, memories, strict=True):
        call = Call(_amount(item.count, item.dtype), source_line())
        transfer = Transfer(not item.is_receive, item.peer, memory, call)
        _group.transfers.setdefault((handle, stream), []).append(transfer)
        reads, writes = ([], [memory]) if item.is_receive else ([memory], [])
        for observe in OBSERVERS:
            observe(group, stream, transfer.described(), reads, writes)
    _start_transfers()


def _start_transfers() -> None:
    while _group.transfers and not _group.depth:
        (handle, stream), transfers = _group.transfers.popitem()
        COMMUNICATORS[handle].launch_transfers(stream, transfers)


@implements("HcclGroupStart")
def _group_start() -> None:
    _group.depth += 1


@implements("HcclGroupEnd")
def _group_end() -> None:
    _group.depth -= 1
    _start_transfers()
