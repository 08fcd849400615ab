"""Try every layout that the profile and the job's size allow, the most promising first."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy

from megatron_npu.errors import OptionError
from megatron_npu.log import size_text
from megatron_npu.planner.buffers import Buffers
from megatron_npu.planner.cost import Amount, Costs, Index, Plan
from megatron_npu.planner.layout import Layout
from megatron_npu.planner.network import Network
from megatron_npu.planner.profile import Point, Profile
from megatron_npu.planner.stages import best_split

_MOST_CHUNKS = 8


@dataclass(frozen=True)
class Job:
    """The size of a training job. `memory` is the bytes of each device."""

    devices: int
    memory: float
    global_batch: int
    # Fields of Layout that the user has chosen, and perhaps the layers of each stage.
    given: Mapping[str, int] = field(default_factory=dict)
    layers: list[int] | None = None
    buffers: Buffers | None = None  # on an NPU, where they take a part of `memory`

    def hccl_bytes(self, layout: Layout, profile: Profile) -> int:
        return self.buffers.bytes_of(layout, profile.model) if self.buffers else 0


def _divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, min(number, most) + 1) if number % n == 0]


def _expert_sizes(profile: Profile, point: Point) -> list[int]:
    """Return the expert-parallel sizes that a measurement covers.

    With the all-to-all dispatcher, the widest measurement also covers its multiples.
    """
    model = profile.model
    like = [p.ep for p in profile.points if (p.tp, p.micro_batch) == (point.tp, point.micro_batch)]
    if not model.experts or point.ep < max(like) or model.dispatcher != "alltoall":
        return [point.ep]
    return [ep for ep in _divisors(model.experts, model.experts) if ep % point.ep == 0]


def _layouts(profile: Profile, point: Point, job: Job) -> Iterator[Layout]:
    """Yield each layout of the job that this measurement covers and the user's choices allow."""
    if job.devices % point.tp:
        return
    count = len(profile.model.layers)
    pipeline_sizes = _divisors(job.devices // point.tp, count)
    for pp, ep in itertools.product(pipeline_sizes, _expert_sizes(profile, point)):
        dp = job.devices // point.tp // pp
        micro_batches, rest = divmod(job.global_batch, dp * point.micro_batch)
        if rest or dp % ep:
            continue
        # On one replica there is nothing to shard, so that is tried only on request.
        may_shard = dp > 1 or "distributed_optimizer" in job.given
        for chunks in _virtual_stages(job, count, pp, micro_batches):
            for recomputed, is_sharded in itertools.product(
                _recomputed_layers(job, count, count / pp / chunks),
                (False, True) if may_shard else (False,),
            ):
                layout = Layout(
                    tp=point.tp,
                    sp=point.sp,
                    pp=pp,
                    dp=dp,
                    ep=ep,
                    micro_batch=point.micro_batch,
                    micro_batches=micro_batches,
                    chunks=chunks,
                    recomputed=recomputed,
                    distributed_optimizer=is_sharded,
                    has_experts=bool(profile.model.experts),
                )
                if all(getattr(layout, name) == value for name, value in job.given.items()):
                    yield layout


def _virtual_stages(job: Job, layers: int, pp: int, micro_batches: int) -> list[int]:
    """Return the numbers of virtual stages on a rank that the interleaved schedule allows."""
    if pp == 1 or layers % pp or micro_batches % pp or job.layers:
        return [1]
    return _divisors(layers // pp, job.given.get("chunks", _MOST_CHUNKS))


def _recomputed_layers(job: Job, layers: int, per_stage: float) -> list[int]:
    """Return the numbers of layers to try recomputing: none, each quarter of a stage, and all."""
    if "recomputed" in job.given:
        return [job.given["recomputed"]]
    quarters = {math.ceil(per_stage * quarter / 4) for quarter in (1, 2, 3)}
    quarters.discard(math.ceil(per_stage))
    return sorted({0, *quarters, layers})


def _split(
    costs: Costs, job: Job, memory: float | None, to_beat: float = math.inf
) -> list[int] | None:
    """Return the layers of each stage in the fastest split that fits in `memory`, if any.

    Without `memory`, return the split that needs least. Splits that cannot take less than `to_beat`
    seconds may be passed over.
    """
    layout, count = costs.layout, len(costs.model.layers)
    if job.layers or layout.chunks > 1 or layout.pp == 1:
        stages = layout.pp * layout.chunks
        layers = job.layers or [count // stages] * stages
        return layers if memory is None or max(costs.memories(layers)) <= memory else None
    # A longer stage would take too long on its own.
    longest = min(count - layout.pp + 1, to_beat / layout.micro_batches / costs.least_pass)

    def cost(stage: int, first: Index, end: Index) -> Amount:
        needed = costs.memory(stage, first, end)
        if memory is None:
            return needed
        return numpy.where(needed <= memory, sum(costs.seconds(stage, first, end)), numpy.inf)

    return best_split(cost, count, layout.pp, max(1, int(longest)))


def best_plans(profile: Profile, network: Network, job: Job, count: int) -> list[Plan]:
    """Return the `count` fastest plans that fit, or raise an error that says why none does.

    Layouts are tried in the order of a lower bound on their time, so the search can stop as soon as
    that bound is no better than the plans that it has.
    """
    candidates = [
        Costs(profile, network, point, layout, job.hccl_bytes(layout, profile))
        for point in profile.points
        for layout in _layouts(profile, point, job)
    ]
    if not candidates:
        raise OptionError(_why_there_is_no_layout(profile, job))
    plans: list[Plan] = []
    fitting = [costs for costs in candidates if _least_with_hccl(costs) <= job.memory]
    bounded = [(costs.least_seconds(), costs) for costs in fitting]
    for bound, costs in sorted(bounded, key=lambda pair: pair[0]):
        to_beat = plans[-1].step_seconds if len(plans) == count else math.inf
        if bound >= to_beat:
            break
        layers = _split(costs, job, job.memory - costs.hccl_bytes, to_beat)
        if layers and costs.least_seconds_of(layers) < to_beat:
            plans = sorted([*plans, costs.plan(layers)], key=lambda plan: plan.step_seconds)[:count]
    if not plans:
        raise OptionError(_how_near(candidates, job))
    return plans


def _least_with_hccl(costs: Costs) -> float:
    return costs.least_memory() + costs.hccl_bytes


def _why_there_is_no_layout(profile: Profile, job: Job) -> str:
    measured = {
        name: sorted({getattr(point, name) for point in profile.points})
        for name in ("tp", "ep", "micro_batch")
    }
    return (
        f"No layout divides {job.devices} devices, a global batch of {job.global_batch} and "
        f"{len(profile.model.layers)} layers{' as you ask' if job.given else ''}. The profile has "
        + ", ".join(f"{name} {sizes}" for name, sizes in measured.items())
        + ". Change one of these."
    )


def _how_near(candidates: list[Costs], job: Job) -> str:
    """Say by how much the plan that needs least memory misses the limit."""
    least, flags, hccl = math.inf, [], 0
    for costs in sorted(candidates, key=_least_with_hccl):
        if _least_with_hccl(costs) >= least:
            break
        layers = _split(costs, job, None)
        if not layers:
            continue
        needed = max(costs.memories(layers)) + costs.hccl_bytes
        if needed < least:
            least, flags, hccl = needed, costs.layout.flags(layers), costs.hccl_bytes
    buffers = f" Of that, HCCL's buffers take {size_text(hccl)}." if hccl else ""
    return (
        f"Nothing fits in {size_text(job.memory)}. The nearest plan needs {size_text(least)}, "
        f"which is {size_text(least - job.memory)} too much: {' '.join(flags)}.{buffers} "
        "Add devices, or profile more tensor ranks or a shorter sequence."
    )
