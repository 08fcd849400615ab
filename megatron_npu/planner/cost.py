"""The time and the memory of a layout, from the blocks that were measured.

A stage is the layers from `first` up to `end`. Those may be arrays, to cost all stages at once.
"""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

import numpy

from megatron_npu.planner import schedule
from megatron_npu.planner.layout import Layout
from megatron_npu.planner.network import Network
from megatron_npu.planner.profile import Block, Point, Profile

_NOTHING = Block(0, 0, 0, 0, 0, 0, 0, 0)


@dataclass(frozen=True)
class Plan:
    layout: Layout
    layers: list[int]
    step_seconds: float
    memory: list[int]  # bytes, on each pipeline rank
    basis: dict[str, str]
    timeline: list[list[schedule.Pass]]

    @property
    def flags(self) -> list[str]:
        return self.layout.flags(self.layers)


class Costs:
    def __init__(self, profile: Profile, network: Network, point: Point, layout: Layout) -> None:
        self.profile, self.network, self.point, self.layout = profile, network, point, layout
        self.blocks, self.model = (
            _with_expert_ranks(profile, network, point, layout.ep),
            profile.model,
        )
        self.last = layout.pp * layout.chunks - 1
        layers = [self.blocks[kind] for kind in self.model.layers]
        self._sums = {
            name: numpy.r_[0.0, numpy.cumsum([vars(layer)[name] for layer in layers])]
            for name in vars(_NOTHING)
        }
        self.least_pass = max(min(b.forward + b.backward for b in layers), 1e-9)
        self._activation = layers[0].output
        # A recomputed layer holds its activations only while its backward pass runs.
        self._layer_extra = max(b.extra + b.kept * bool(layout.recomputed) for b in layers)
        self._plain_extra = max(b.extra for b in layers)
        self._replicas = network.kind(layout.tp * layout.dp)
        self._stages = network.kind(layout.tp * layout.dp * layout.pp)
        self._send = network.seconds("send", self._activation, min(layout.pp, 2), self._stages)

    def _ends(self, stage: int, name: str) -> float:
        names = ["embedding"] * (stage == 0) + ["norm", "head"] * (stage == self.last)
        return sum(vars(self.blocks[block])[name] for block in names)

    def _sum(self, name: str, first: Any, end: Any) -> Any:
        return self._sums[name][end] - self._sums[name][first]

    def _recomputed_end(self, first: Any, end: Any) -> Any:
        return numpy.minimum(first + self.layout.recomputed, end)

    def seconds(self, stage: int, first: Any, end: Any) -> tuple[Any, Any]:
        """Forward and backward, each with the send that follows it."""
        forward = self._sum("forward", first, end) + self._ends(stage, "forward")
        backward = self._sum("backward", first, end) + self._ends(stage, "backward")
        backward = backward + self._sum("forward", first, self._recomputed_end(first, end))
        return forward + self._send * (stage < self.last), backward + self._send * (stage > 0)

    def parameters(self, stage: int, first: Any, end: Any) -> tuple[Any, Any]:
        """Dense and expert."""
        experts = self._sum("expert_parameters", first, end)
        dense = self._sum("parameters", first, end) - experts + self._ends(stage, "parameters")
        if self.model.is_tied and self.layout.pp == 1:
            dense = dense - self.blocks["head"].parameters
        return dense, experts

    def _small(self, stage: int, first: Any, end: Any) -> Any:
        return self._sum("small_parameters", first, end) + self._ends(stage, "small_parameters")

    def _updated(self, dense: Any, experts: Any) -> Any:
        layout = self.layout
        return (
            (dense + experts * layout.ep) / layout.dp
            if layout.distributed_optimizer
            else dense + experts
        )

    def _kept(self, stage: int, first: Any, end: Any) -> Any:
        middle = self._recomputed_end(first, end)
        kept = self._sum("output", first, middle) + self._sum("kept", middle, end)
        return kept + self._ends(stage, "kept") + self._activation * (stage > 0)

    def _state(self, dense: Any, experts: Any) -> Any:
        """Weights, gradients, Adam's moments, and the main copies of 16-bit weights."""
        model = self.model
        state = (dense + experts) * (
            model.weight_bytes + model.gradient_bytes
        ) + self.point.resident
        return state + self._updated(dense, experts) * (8 + 4 * (model.weight_bytes < 4))

    def _peak(
        self, rank: int, dense: Any, experts: Any, small: Any, held: Any, recomputes_all: Any
    ) -> Any:
        """`held` is the most activations that the rank has at once."""
        blocks, updated = self.blocks, self._updated(dense, experts)
        passing = numpy.where(recomputes_all, self._layer_extra, self._plain_extra)
        if rank == self.layout.pp - 1:  # the head's activations go before any layer's backward pass
            head = blocks["head"].kept + blocks["norm"].kept
            passing = numpy.maximum(passing - head, blocks["head"].extra)
        between_steps = (
            small
            * updated
            / numpy.maximum(dense + experts, 1)
            * self.profile.optimizer.joining_bytes
        )
        between_steps = between_steps + updated * 4 * (self.model.gradient_bytes < 4)  # in fp32
        if rank == 0:
            between_steps = numpy.maximum(
                between_steps, blocks["embedding"].extra + self._activation
            )
        return self._state(dense, experts) + numpy.maximum(held + passing, between_steps)

    def memory(self, rank: int, first: Any, end: Any) -> Any:
        """With no virtual stages."""
        in_flight = min(self.layout.pp - rank, self.layout.micro_batches)
        held = in_flight * self._kept(rank, first, end)
        recomputes_all = end - first <= self.layout.recomputed
        return self._peak(
            rank,
            *self.parameters(rank, first, end),
            self._small(rank, first, end),
            held,
            recomputes_all,
        )

    def _rank_memory(self, rank: int, spans: list[tuple[int, int]]) -> tuple[float, float, float]:
        """The peak, and the dense and expert parameters."""
        layout, own = self.layout, range(rank, self.last + 1, self.layout.pp)
        dense, experts = numpy.sum([self.parameters(stage, *spans[stage]) for stage in own], 0)
        small = sum(self._small(stage, *spans[stage]) for stage in own)
        kept = {stage: self._kept(stage, *spans[stage]) for stage in own}
        # Beyond these micro-batches the schedule only repeats itself.
        passes = schedule.order(
            rank, layout.pp, layout.chunks, min(layout.micro_batches, 4 * layout.pp)
        )
        held = max(
            itertools.accumulate(kept[s] if is_forward else -kept[s] for is_forward, _, s in passes)
        )
        recomputes_all = spans[rank][1] - spans[rank][0] <= layout.recomputed
        return float(self._peak(rank, dense, experts, small, held, recomputes_all)), dense, experts

    def after_the_passes(self, dense: float, experts: float) -> tuple[float, float]:
        """Seconds to sum the gradients, and then to update the weights."""
        layout, model, optimizer = self.layout, self.model, self.profile.optimizer

        def across_replicas(collective: str, width: int) -> float:
            parts = ((dense, layout.dp), (experts, layout.dp // layout.ep))
            return sum(
                self.network.seconds(collective, n * width, r, self._replicas) for n, r in parts
            )

        is_sharded = layout.distributed_optimizer
        summing = across_replicas(
            "reduce_scatter" if is_sharded else "all_reduce", model.gradient_bytes
        )
        updating = self._updated(dense, experts) * optimizer.step_seconds
        updating += across_replicas("all_gather", model.weight_bytes) if is_sharded else 0.0
        return summing + (dense + experts) * optimizer.buffer_seconds, updating

    def least_seconds(self) -> float:
        """No split of the layers is faster: it has the work shared out evenly."""
        layout, count = self.layout, len(self.model.layers)
        layers = [self.blocks[kind] for kind in {*self.model.layers}]
        work = sum(self._sum(n, 0, count) + self._ends(0, n) for n in ("forward", "backward"))
        if self.last:
            work += self._ends(self.last, "forward") + self._ends(self.last, "backward")
        work += min(layout.recomputed, count) * min(b.forward for b in layers)
        least_pass = self.least_pass
        slowest = max(work / layout.pp, -(-count // layout.pp) * least_pass)
        return max(
            layout.micro_batches * slowest,
            work + (layout.micro_batches - 1) * least_pass,
        )

    def least_seconds_of(self, layers: list[int]) -> float:
        """A rank waits for the first micro-batch, does all its passes, and sends the last back."""
        passes = numpy.array([sum(self.seconds(s, *span)) for s, span in enumerate(_spans(layers))])
        passes = passes.reshape(self.layout.chunks, self.layout.pp)
        return max(passes[0].cumsum() - passes[0] + self.layout.micro_batches * passes.sum(0))

    def least_memory(self) -> float:
        """No split needs less on its fullest rank."""
        count = len(self.model.layers)
        dense, experts = (n / self.layout.pp for n in self.parameters(-1, 0, count))
        return self._state(max(dense, 0), experts)

    def memories(self, layers: list[int]) -> list[int]:
        spans = _spans(layers)
        return [int(self._rank_memory(rank, spans)[0]) for rank in range(self.layout.pp)]

    def plan(self, layers: list[int]) -> Plan:
        layout, spans = self.layout, _spans(layers)
        seconds = [[*map(float, self.seconds(stage, *span))] for stage, span in enumerate(spans)]
        forward, backward = zip(*seconds, strict=True)
        timeline = schedule.timeline(forward, backward, layout.pp, layout.micro_batches)
        ranks = [self._rank_memory(rank, spans) for rank in range(layout.pp)]
        afterwards = [self.after_the_passes(*rank[1:]) for rank in ranks]
        # The gradient norm needs every rank's sum.
        step = max(own[-1].end + after[0] for own, after in zip(timeline, afterwards, strict=True))
        if self.model.is_tied and layout.pp > 1:
            size = self.blocks["head"].parameters * self.model.gradient_bytes
            step += self.network.seconds("all_reduce", size, 2, self._stages)
        step += max(after[1] for after in afterwards)
        return Plan(
            layout, layers, float(step), [int(r[0]) for r in ranks], self._basis(), timeline
        )

    def _basis(self) -> dict[str, str]:
        layout, measured = self.layout, self.point.ep
        layers = "measured" if layout.ep == measured else f"extrapolated from EP={measured}"
        basis = {"layers": layers, "optimizer": "extrapolated from one layer's parameters"}
        if layout.dp > 1:
            basis["data-parallel traffic"] = self.network.basis(layout.dp, self._replicas)
        if layout.pp > 1:
            basis["pipeline traffic"] = self.network.basis(None, self._stages)
        return basis


def _spans(layers: list[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise([0, *itertools.accumulate(layers)]))


def _with_expert_ranks(
    profile: Profile, network: Network, point: Point, ep: int
) -> dict[str, Block]:
    """On more ranks an expert layer does the same work, with fewer weights and a wider exchange."""
    if ep == point.ep:
        return point.blocks
    model, layer = profile.model, point.blocks["moe"]

    def exchanges(ranks: int) -> float:
        size = layer.output * model.experts_per_token
        return 2 * network.seconds("all_to_all", size, ranks, network.kind(point.tp * ranks))

    more, experts = (
        max(0.0, exchanges(ep) - exchanges(point.ep)),
        layer.expert_parameters * point.ep // ep,
    )
    wider = dataclasses.replace(
        layer,
        forward=layer.forward + more,
        backward=layer.backward + more,
        parameters=layer.parameters - layer.expert_parameters + experts,
        expert_parameters=experts,
    )
    return point.blocks | {"moe": wider}
