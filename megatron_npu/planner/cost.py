"""Predict the time and the memory of a layout, from the blocks that were measured.

A stage holds the layers from `first` up to `end`. Those may be arrays, to cost all of a stage's
possible extents at once.
"""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy

from megatron_npu.planner import schedule
from megatron_npu.planner.layout import Layout
from megatron_npu.planner.network import Network
from megatron_npu.planner.profile import Block, Point, Profile

# Each is one number or a numpy array of them, which numpy's types cannot say without casts.
Index = Any  # of a layer
Amount = Any  # seconds, bytes or parameters

_QUANTITIES = [field.name for field in dataclasses.fields(Block)]


@dataclass(frozen=True)
class Plan:
    """A layout with its layers split among the stages, and what we predict for it."""

    layout: Layout
    layers: list[int]  # of each stage
    step_seconds: float
    memory: list[int]  # bytes, on each pipeline rank
    basis: dict[str, str]  # what was measured, and what extrapolated
    timeline: list[list[schedule.Pass]]
    hccl_bytes: int = 0  # on every rank, beside `memory`

    @property
    def flags(self) -> list[str]:
        return self.layout.flags(self.layers)


class Costs:
    """The cost model of one layout, for any split of the layers among its stages."""

    def __init__(
        self, profile: Profile, network: Network, point: Point, layout: Layout, hccl_bytes: int = 0
    ) -> None:
        self.hccl_bytes = hccl_bytes
        self.profile = profile
        self.network = network
        self.point = point
        self.layout = layout
        self.model = profile.model
        self.blocks = _with_expert_ranks(profile, network, point, layout.ep)
        self.last = layout.pp * layout.chunks - 1  # the last stage
        layers = [self.blocks[kind] for kind in self.model.layers]
        # Prefix sums over the layers, so that any stage's total is one subtraction.
        self._sums = {
            name: numpy.r_[0.0, numpy.cumsum([getattr(layer, name) for layer in layers])]
            for name in _QUANTITIES
        }
        self.least_pass = max(min(b.forward + b.backward for b in layers), 1e-9)
        self._activation = layers[0].output
        self._plain_extra = max(b.extra for b in layers)
        self._layer_extra = self._plain_extra
        if layout.recomputed:  # such a layer holds its activations only during its backward pass
            self._layer_extra = max(b.extra + b.kept for b in layers)
        self._replicas = network.kind(layout.tp * layout.dp)
        self._stages = network.kind(layout.tp * layout.dp * layout.pp)
        self._send = network.seconds("send", self._activation, min(layout.pp, 2), self._stages)

    def _ends(self, stage: int, name: str) -> float:
        """Sum a quantity over the blocks that only the first and the last stage have."""
        blocks = []
        if stage == 0:
            blocks += ["embedding"]
        if stage == self.last:
            blocks += ["norm", "head"]
        return sum(getattr(self.blocks[block], name) for block in blocks)

    def _sum(self, name: str, first: Index, end: Index) -> Amount:
        return self._sums[name][end] - self._sums[name][first]

    def _recomputed_end(self, first: Index, end: Index) -> Index:
        return numpy.minimum(first + self.layout.recomputed, end)

    def seconds(self, stage: int, first: Index, end: Index) -> tuple[Amount, Amount]:
        """Return a stage's forward and backward time, each with the send that follows it."""
        forward = self._sum("forward", first, end) + self._ends(stage, "forward")
        backward = self._sum("backward", first, end) + self._ends(stage, "backward")
        backward = backward + self._sum("forward", first, self._recomputed_end(first, end))
        if stage < self.last:
            forward = forward + self._send
        if stage > 0:
            backward = backward + self._send
        return forward, backward

    def parameters(self, stage: int, first: Index, end: Index) -> tuple[Amount, Amount]:
        """Return a stage's dense parameters and its expert parameters, on one rank."""
        experts = self._sum("expert_parameters", first, end)
        dense = self._sum("parameters", first, end) - experts + self._ends(stage, "parameters")
        if self.model.is_tied and self.layout.pp == 1:
            dense = dense - self.blocks["head"].parameters
        return dense, experts

    def _small(self, stage: int, first: Index, end: Index) -> Amount:
        return self._sum("small_parameters", first, end) + self._ends(stage, "small_parameters")

    def _updated(self, dense: Amount, experts: Amount) -> Amount:
        """Return how many parameters one rank's optimizer updates."""
        if self.layout.distributed_optimizer:
            return (dense + experts * self.layout.ep) / self.layout.dp
        return dense + experts

    def _kept(self, stage: int, first: Index, end: Index) -> Amount:
        """Return the bytes that a stage keeps for the backward pass of one micro-batch."""
        middle = self._recomputed_end(first, end)
        kept = self._sum("output", first, middle) + self._sum("kept", middle, end)
        received = self._activation if stage > 0 else 0
        return kept + self._ends(stage, "kept") + received

    def _state(self, dense: Amount, experts: Amount) -> Amount:
        """Return the bytes of the weights, the gradients, the optimizer's state and the caches."""
        model = self.model
        state = (dense + experts) * (model.weight_bytes + model.gradient_bytes)
        # Adam's two moments in fp32, and the fp32 main copy of a 16-bit weight.
        optimizer_bytes = 12 if model.weight_bytes < 4 else 8
        return state + self.point.resident + self._updated(dense, experts) * optimizer_bytes

    def _peak(
        self,
        rank: int,
        dense: Amount,
        experts: Amount,
        small: Amount,
        held: Amount,
        recomputes_all: Amount,
    ) -> Amount:
        """Return a rank's peak memory, where `held` is the most activations that it has at once.

        The peak comes either during a pass or, when no activation is held, around the update.
        """
        blocks, updated = self.blocks, self._updated(dense, experts)
        passing = numpy.where(recomputes_all, self._layer_extra, self._plain_extra)
        if rank == self.layout.pp - 1:  # the head's activations go before any layer's backward pass
            head = blocks["head"].kept + blocks["norm"].kept
            passing = numpy.maximum(passing - head, blocks["head"].extra)
        small_updated = small * updated / numpy.maximum(dense + experts, 1)
        between_steps = small_updated * self.profile.optimizer.joining_bytes
        if self.model.gradient_bytes < 4:  # the optimizer copies the gradients to fp32
            between_steps = between_steps + updated * 4
        if rank == 0:
            between_steps = numpy.maximum(
                between_steps, blocks["embedding"].extra + self._activation
            )
        return self._state(dense, experts) + numpy.maximum(held + passing, between_steps)

    def memory(self, rank: int, first: Index, end: Index) -> Amount:
        """Return a pipeline rank's peak memory, in a layout with no virtual stages."""
        in_flight = min(self.layout.pp - rank, self.layout.micro_batches)
        held = in_flight * self._kept(rank, first, end)
        recomputes_all = end - first <= self.layout.recomputed
        dense, experts = self.parameters(rank, first, end)
        return self._peak(rank, dense, experts, self._small(rank, first, end), held, recomputes_all)

    def _rank_memory(self, rank: int, spans: list[tuple[int, int]]) -> tuple[float, float, float]:
        """Return a rank's peak memory and its dense and expert parameters, over all its stages."""
        layout = self.layout
        own = range(rank, self.last + 1, layout.pp)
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
        """Return the seconds to reduce the gradients, and then those to update the weights."""
        layout, model, optimizer = self.layout, self.model, self.profile.optimizer

        def across_replicas(collective: str, width: int) -> float:
            seconds, link = self.network.seconds, self._replicas
            of_dense = seconds(collective, dense * width, layout.dp, link)
            return of_dense + seconds(collective, experts * width, layout.dp // layout.ep, link)

        updating = self._updated(dense, experts) * optimizer.step_seconds
        if layout.distributed_optimizer:
            summing = across_replicas("reduce_scatter", model.gradient_bytes)
            updating += across_replicas("all_gather", model.weight_bytes)
        else:
            summing = across_replicas("all_reduce", model.gradient_bytes)
        return summing + (dense + experts) * optimizer.buffer_seconds, updating

    def least_seconds(self) -> float:
        """Return a lower bound on the step for any split, from sharing the work out evenly."""
        layout, count = self.layout, len(self.model.layers)
        layers = [self.blocks[kind] for kind in set(self.model.layers)]
        work = sum(self._sum(n, 0, count) + self._ends(0, n) for n in ("forward", "backward"))
        if self.last:
            work += self._ends(self.last, "forward") + self._ends(self.last, "backward")
        work += min(layout.recomputed, count) * min(b.forward for b in layers)
        least_pass = self.least_pass
        slowest = max(work / layout.pp, math.ceil(count / layout.pp) * least_pass)
        return max(
            layout.micro_batches * slowest,
            work + (layout.micro_batches - 1) * least_pass,
        )

    def least_seconds_of(self, layers: list[int]) -> float:
        """Return a lower bound on the step for one split, without simulating the schedule.

        A rank waits for the first micro-batch, runs all its passes, and sends the last one back.
        """
        passes = numpy.array([sum(self.seconds(s, *span)) for s, span in enumerate(_spans(layers))])
        passes = passes.reshape(self.layout.chunks, self.layout.pp)
        return max(passes[0].cumsum() - passes[0] + self.layout.micro_batches * passes.sum(0))

    def least_memory(self) -> float:
        """Return a lower bound on the memory of the fullest rank, for any split."""
        count = len(self.model.layers)
        dense, experts = (n / self.layout.pp for n in self.parameters(-1, 0, count))
        return self._state(max(dense, 0), experts)

    def memories(self, layers: list[int]) -> list[int]:
        """Return each pipeline rank's peak memory, given the number of layers in each stage."""
        spans = _spans(layers)
        return [int(self._rank_memory(rank, spans)[0]) for rank in range(self.layout.pp)]

    def plan(self, layers: list[int]) -> Plan:
        """Simulate one training step, given the number of layers in each stage."""
        layout, spans = self.layout, _spans(layers)
        seconds = [self.seconds(stage, *span) for stage, span in enumerate(spans)]
        forward = [float(each) for each, _ in seconds]
        backward = [float(each) for _, each in seconds]
        timeline = schedule.timeline(forward, backward, layout.pp, layout.micro_batches)
        ranks = [self._rank_memory(rank, spans) for rank in range(layout.pp)]
        afterwards = [self.after_the_passes(dense, experts) for _, dense, experts in ranks]
        # The gradient norm needs every rank's sum.
        step = max(
            own[-1].end + summing for own, (summing, _) in zip(timeline, afterwards, strict=True)
        )
        if self.model.is_tied and layout.pp > 1:
            size = self.blocks["head"].parameters * self.model.gradient_bytes
            step += self.network.seconds("all_reduce", size, 2, self._stages)
        step += max(updating for _, updating in afterwards)
        memory = [int(peak) for peak, _, _ in ranks]
        return Plan(layout, layers, float(step), memory, self._basis(), timeline, self.hccl_bytes)

    def _basis(self) -> dict[str, str]:
        layout, measured = self.layout, self.point.ep
        layers = "modelled" if self.profile.hardware.rehearsed else "measured"
        if layout.ep != measured:
            layers = f"extrapolated from EP={measured}"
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
    """Return the measured blocks, extrapolated to `ep` expert-parallel ranks.

    On more ranks an MoE layer does the same work, with fewer weights and a wider all-to-all.
    """
    if ep == point.ep:
        return point.blocks
    model, layer = profile.model, point.blocks["moe"]

    def exchanges(ranks: int) -> float:
        size = layer.output * model.experts_per_token
        return 2 * network.seconds("all_to_all", size, ranks, network.kind(point.tp * ranks))

    more = max(0.0, exchanges(ep) - exchanges(point.ep))
    experts = layer.expert_parameters * point.ep // ep
    wider = dataclasses.replace(
        layer,
        forward=layer.forward + more,
        backward=layer.backward + more,
        parameters=layer.parameters - layer.expert_parameters + experts,
        expert_parameters=experts,
    )
    return point.blocks | {"moe": wider}
