"""The modelled seconds of a kernel, a collective or a transfer on a chip."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from megatron_npu.backends.chips import Chip
from megatron_npu.rehearsal.events import ATTENTION, Collective, HostWork, Kernel, Transfer, Work

_SHORTEST_KERNEL = 2e-6  # seconds, from Ascend's msmodeling
_BETWEEN_NODES = 1e-5  # seconds for each doubling of the nodes in a collective, likewise
_ON_THE_AI_CPU = 3e-4  # seconds for a call
_HOST_MEMORY_BANDWIDTH = 20e9  # bytes a second, assumed for one of a node's ranks
_CROSSES_TWICE = {"all_reduce", "broadcast", "reduce"}  # as a reduce-scatter and an all-gather


@dataclass(frozen=True)
class Constants:
    """What `python -m benchmarks.rehearsal` fits to recorded runs. See docs/rehearsal.md.

    Attributes:
        matmul, attention: the share of the chip's peak flops that these kernels reach.
        memory: the share of the memory's bandwidth that a kernel reaches.
        link: the share of a link's bandwidth that HCCL reaches.
        launch: the host's seconds for one kernel, with the Python that leads to it. Assumed.
        collective: the host's seconds for one call of HCCL, and also that call's least time.
    """

    matmul: float = 0.90
    attention: float = 0.33
    memory: float = 0.51
    link: float = 0.73
    launch: float = 25e-6
    collective: float = 310e-6


@dataclass(frozen=True)
class Costs:
    chip: Chip
    constants: Constants = Constants()

    def of_kernel(self, kernel: Kernel) -> float:
        return self._of_work(kernel.work) + (_ON_THE_AI_CPU if kernel.on_ai_cpu else 0.0)

    def _of_work(self, work: Work) -> float:
        """A kernel is bound by its arithmetic, by the memory or by the link to the host."""
        chip, constants = self.chip, self.constants
        share = constants.attention if work.kind == ATTENTION else constants.matmul
        return work.launches * _SHORTEST_KERNEL + max(
            work.flops / (share * chip.tflops(work.dtype) * 1e12),
            work.device_bytes / (constants.memory * chip.memory_bandwidth),
            work.host_bytes / chip.host_bandwidth,
        )

    def of_host_work(self, work: HostWork) -> float:
        return work.size / _HOST_MEMORY_BANDWIDTH

    def of_collective(self, collective: Collective, rank: int) -> float:
        """Return the seconds from the arrival of its last rank."""
        count = len(collective.ranks)
        if count == 1:
            return _SHORTEST_KERNEL
        if collective.name == "all_to_all":
            seconds = self._of_sends(rank, collective.ranks, collective.sizes)
        else:
            crossings = 2 if collective.name in _CROSSES_TWICE else 1
            seconds = crossings * self._of_a_gather(rank, collective.ranks, collective.sizes[0])
        if collective.fused_with:  # in as many pieces as ranks, of which one is not hidden
            hidden = min(seconds, self._of_work(collective.fused_with)) * (1 - 1 / count)
            return seconds - hidden + self.constants.collective
        nodes = len({self._node(each) for each in collective.ranks})
        return seconds + self.constants.collective + _BETWEEN_NODES * math.log2(nodes)

    def of_transfer(self, transfer: Transfer, rank: int) -> float:
        return self.constants.collective + self._of_sends(rank, [transfer.peer], [transfer.size])

    def _of_a_gather(self, rank: int, ranks: Sequence[int], size: int) -> float:
        """Each device exchanges its share between the nodes, and then the rest within its own."""
        links = self.chip.links
        local = sum(self._node(each) == self._node(rank) for each in ranks)
        within = size * (1 - 1 / local) / links.among(local)
        between = size / local * (1 - local / len(ranks)) / links.between
        return (within + between) / self.constants.link

    def _of_sends(self, rank: int, peers: Sequence[int], sizes: Sequence[int]) -> float:
        """The sends within the node and those that leave it take different links at once."""
        links = self.chip.links
        others = [(peer, size) for peer, size in zip(peers, sizes, strict=True) if peer != rank]
        local = [size for peer, size in others if self._node(peer) == self._node(rank)]
        remote = sum(size for _, size in others) - sum(local)
        slower = max(sum(local) / links.among(len(local) + 1), remote / links.between)
        return slower / self.constants.link

    def _node(self, rank: int) -> int:
        return rank // self.chip.links.devices_per_node
