"""Try every layout that the profile and the job's size allow, the most promising first."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy

from megatron_npu.errors import OptionError
from megatron_npu.planner.cost import Costs, Plan
from megatron_npu.planner.layout import Layout
from megatron_npu.planner.network import Network
from megatron_npu.planner.profile import Point, Profile
from megatron_npu.planner.stages import best_split

_MOST_CHUNKS = 8


@dataclass(frozen=True)
class Job:
    devices: int
    memory: float
    global_batch: int
    # Fields of Layout that the user has chosen, and perhaps the layers of each stage.
    given: Mapping[str, Any] = field(default_factory=dict)
    layers: list[int] | None = None


def _divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, min(number, most) + 1) if number % n == 0]


def _expert_sizes(profile: Profile, point: Point) -> list[int]:
    """The measured one, and beyond the widest measured those that all-to-all makes alike."""
    model = profile.model
    like = [p.ep for p in profile.points if (p.tp, p.micro_batch) == (point.tp, point.micro_batch)]
    if not model.experts or point.ep < max(like) or model.dispatcher != "alltoall":
        return [point.ep]
    return [ep for ep in _divisors(model.experts, model.experts) if ep % point.ep == 0]


def _layouts(profile: Profile, point: Point, job: Job) -> Iterator[Layout]:
    count, given = len(profile.model.layers), job.given
    if job.devices % point.tp:
        return
    for pp, ep in itertools.product(
        _divisors(job.devices // point.tp, count), _expert_sizes(profile, point)
    ):
        dp = job.devices // point.tp // pp
        micro_batches, rest = divmod(job.global_batch, dp * point.micro_batch)
        if rest or dp % ep:
            continue
        interleaves = pp > 1 and count % pp == 0 and micro_batches % pp == 0 and not job.layers
        for chunks in (
            _divisors(count // pp, given.get("chunks", _MOST_CHUNKS)) if interleaves else [1]
        ):
            stage = count / pp / chunks
            amounts = {0, count} | (
                {math.ceil(stage * q / 4) for q in (1, 2, 3)} - {math.ceil(stage)}
            )
            amounts = {given["recomputed"]} if "recomputed" in given else amounts
            for recomputed, is_sharded in itertools.product(sorted(amounts), (False, True)):
                sizes = point.tp, point.sp, pp, dp, ep, point.micro_batch, micro_batches
                layout = Layout(*sizes, chunks, recomputed, is_sharded, bool(profile.model.experts))
                is_idle = is_sharded and dp == 1 and "distributed_optimizer" not in given
                if not is_idle and all(vars(layout)[name] == given[name] for name in given):
                    yield layout


def _split(
    costs: Costs, job: Job, memory: float | None, to_beat: float = math.inf
) -> list[int] | None:
    """The fastest that fits in `memory`. With none, the one that needs least."""
    layout, count = costs.layout, len(costs.model.layers)
    if job.layers or layout.chunks > 1 or layout.pp == 1:
        stages = layout.pp * layout.chunks
        layers = job.layers or [count // stages] * stages
        return layers if memory is None or max(costs.memories(layers)) <= memory else None
    # A longer stage would take too long on its own.
    longest = min(count - layout.pp + 1, to_beat / layout.micro_batches / costs.least_pass)

    def cost(stage: int, first: Any, end: Any) -> Any:
        needed = costs.memory(stage, first, end)
        if memory is None:
            return needed
        return numpy.where(needed <= memory, sum(costs.seconds(stage, first, end)), numpy.inf)

    return best_split(cost, count, layout.pp, max(1, int(longest)))


def best_plans(profile: Profile, network: Network, job: Job, count: int) -> list[Plan]:
    candidates = [
        Costs(profile, network, point, layout)
        for point in profile.points
        for layout in _layouts(profile, point, job)
    ]
    if not candidates:
        raise OptionError(_why_there_is_no_layout(profile, job))
    plans: list[Plan] = []
    fitting = [costs for costs in candidates if costs.least_memory() <= job.memory]
    for bound, costs in sorted(((c.least_seconds(), c) for c in fitting), key=lambda pair: pair[0]):
        to_beat = plans[-1].step_seconds if len(plans) == count else math.inf
        if bound >= to_beat:
            break
        if (layers := _split(costs, job, job.memory, to_beat)) and costs.least_seconds_of(
            layers
        ) < to_beat:
            plans = sorted([*plans, costs.plan(layers)], key=lambda plan: plan.step_seconds)[:count]
    if not plans:
        raise OptionError(_how_near(candidates, job))
    return plans


def _why_there_is_no_layout(profile: Profile, job: Job) -> str:
    measured = {
        name: sorted({vars(point)[name] for point in profile.points})
        for name in ("tp", "ep", "micro_batch")
    }
    return (
        f"No layout divides {job.devices} devices, a global batch of {job.global_batch} and "
        f"{len(profile.model.layers)} layers{' as you ask' if job.given else ''}. The profile has "
        + ", ".join(f"{name} {sizes}" for name, sizes in measured.items())
        + ". Change one of these."
    )


def _how_near(candidates: list[Costs], job: Job) -> str:
    least, flags = math.inf, []
    for costs in sorted(candidates, key=Costs.least_memory):
        if costs.least_memory() >= least:
            break
        if (layers := _split(costs, job, None)) and (needed := max(costs.memories(layers))) < least:
            least, flags = needed, costs.layout.flags(layers)
    return (
        f"Nothing fits in {size_text(job.memory)}. The nearest plan needs {size_text(least)}, "
        f"which is {size_text(least - job.memory)} too much: {' '.join(flags)}. Add devices, or "
        "profile more tensor ranks or a shorter sequence."
    )


def size_text(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
