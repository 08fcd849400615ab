"""Report each pair of accesses to the same bytes, one of them a write, that nothing orders."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from megatron_npu.emulator.hccl.communicator import Call, Communicator
from megatron_npu.emulator.races import findings
from megatron_npu.emulator.races.history import Access, Block, History
from megatron_npu.emulator.races.regions import Region
from megatron_npu.emulator.source import source_line

# A tensor, and whether it is written.
Use = tuple[Tensor, bool]


class Detector:
    def __init__(self) -> None:
        self.history = History()
        self._stream_names: dict[int | None, str] = {None: "the host"}

    def kernel(self, name: str, stream: int, uses: Iterable[Use]) -> None:
        """Check and note what a kernel does with device tensors, or a copy with pinned ones."""
        accesses = []
        for tensor, is_write in uses:
            region = Region.of_tensor(tensor)
            if tensor.is_cpu:
                block: Block | None = Block(pinned=StorageWeakRef(tensor.untyped_storage()))
            else:
                block = self.history.block_at(region.start)
            accesses.append((region, is_write, block))
        self._launch(f"{name} at {source_line()}", stream, accesses)

    def collective(
        self,
        group: Communicator,
        stream: int,
        call: Call,
        reads: Sequence[memoryview],
        writes: Sequence[memoryview],
    ) -> None:
        self._stream_names[stream] = f"HCCL's stream for ranks {group.global_ranks}"
        accesses = []
        for memories, is_write in ((writes, True), (reads, False)):
            for region in map(Region.of_memory, filter(len, memories)):
                accesses.append((region, is_write, self.history.block_at(region.start)))
        name = call.what.partition(" ")[0]
        self._launch(f"{name} at {call.line}", stream, accesses)

    def host(self, name: str, uses: Iterable[Use]) -> None:
        """Check what the host does with its own tensors. Later launches come after it anyway."""
        if not self.history.has_pinned_copies():
            return
        for tensor, is_write in uses:
            new = Access(Region.of_tensor(tensor), is_write, f"{name} at {source_line()}", None)
            for old in self.history.conflicts(new, self.history.clocks.host):
                if old.block and old.block.pinned:  # only the emulator reads a device's memory
                    self._report(old, new)
                    return

    def _launch(
        self, what: str, stream: int, touched: list[tuple[Region, bool, Block | None]]
    ) -> None:
        clock = self.history.clocks.launch(stream)
        accesses = [
            Access(region, is_write, what, stream, clock[stream], block)
            for region, is_write, block in touched
        ]
        pairs = {
            old.what: (old, new) for new in accesses for old in self.history.conflicts(new, clock)
        }
        for old, new in pairs.values():
            self._report(old, new)
        for access in accesses:
            self.history.add(access)

    def _report(self, old: Access, new: Access) -> None:
        distributed = torch.distributed
        where = f" on rank {distributed.get_rank()}" if distributed.is_initialized() else ""
        lines = [f"A race{where}, since nothing orders these two accesses to the same memory:"]
        for access in (old, new):
            kind = "write" if access.is_write else "read"
            lines.append(f"  {kind} by {access.what}, on {self._name_of(access.stream)}")
        if old.block and old.block.freed_at:
            lines.append(
                f"  In between, the memory was freed at {old.block.freed_at} and reused. Call "
                "record_stream on the tensor, or wait before freeing it."
            )
        findings.report("\n".join(lines))

    def _name_of(self, stream: int | None) -> str:
        if stream == torch.get_device_module("npu").default_stream().npu_stream:
            return "the default stream"
        others = sum(name.startswith("side") for name in self._stream_names.values())
        return self._stream_names.setdefault(stream, f"side stream {others + 1}")
