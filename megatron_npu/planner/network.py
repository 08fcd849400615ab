"""Predict the time of a collective, from a measured link or from a stated bandwidth."""

from dataclasses import dataclass

import numpy

from megatron_npu.backends.chips import OTHER_LINKS, Links
from megatron_npu.planner.profile import Link

_LATENCY = 2e-5  # seconds for one hop


@dataclass(frozen=True)
class Network:
    """A cluster's two kinds of link: "within" a node, and "between" nodes.

    A bandwidth that the user states, in bytes a second, wins over a measured link. With neither,
    the link has the bandwidth that is `assumed` for the chip.
    """

    links: dict[str, Link]
    bandwidths: dict[str, float]
    ranks_per_node: int
    devices: int
    assumed: Links = OTHER_LINKS
    is_modelled: bool = False  # `links` come from a rehearsal

    def kind(self, span: int) -> str:
        """Return the slowest kind of link among `span` consecutive ranks, anywhere in the job."""
        is_local = self.devices <= self.ranks_per_node or self.ranks_per_node % span == 0
        return "within" if is_local else "between"

    def seconds(self, collective: str, size: float, ranks: int, kind: str) -> float:
        """Predict one collective among `ranks`, where `size` is the bytes of the whole tensor."""
        if ranks == 1 or not size:
            return 0.0
        if kind in self.bandwidths or kind not in self.links:
            hops = (ranks - 1) * (2 if collective == "all_reduce" else 1)
            piece = size if collective == "send" else size / ranks
            return hops * (_LATENCY + piece / self._bandwidth(kind, ranks))
        link = self.links[kind]
        sizes, times = link.sizes, link.seconds[collective]
        measured = float(numpy.interp(size, sizes, times)) * max(1, size / sizes[-1])
        if collective == "send":
            return measured
        # As a ring: each rank sends all but its own share, and each further one adds a hop.
        launch = min(times[0], measured)
        shares = (1 - 1 / ranks) / (1 - 1 / link.ranks)
        hops = max(0, ranks - link.ranks) * {"all_reduce": 2, "all_to_all": 0}.get(collective, 1)
        return launch + hops * _LATENCY + (measured - launch) * shares

    def _bandwidth(self, kind: str, ranks: int) -> float:
        if kind in self.bandwidths:
            return self.bandwidths[kind]
        return self.assumed.among(ranks) if kind == "within" else self.assumed.between

    def basis(self, ranks: int | None, kind: str) -> str:
        """Say what a prediction among `ranks` rests on. `ranks` is None for a send."""
        if kind in self.bandwidths:
            return f"from the stated {self.bandwidths[kind] / 1e9:g} GB/s {kind} nodes"
        if kind not in self.links:
            return f"from an assumed {self._bandwidth(kind, ranks or 2) / 1e9:g} GB/s {kind} nodes"
        measured = self.links[kind].ranks
        if ranks in (None, measured):
            return "modelled" if self.is_modelled else "measured"
        return f"extrapolated from {measured} ranks {kind} nodes"
