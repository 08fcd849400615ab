"""Rehearse every stage of a job, and put the results together."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from megatron_npu.rehearsal import player
from megatron_npu.rehearsal.advice import Remedy, Settings, remedies_for
from megatron_npu.rehearsal.clock import step, trace
from megatron_npu.rehearsal.clock.costs import Costs
from megatron_npu.rehearsal.events import Event, HostSync, Kernel, Recording
from megatron_npu.rehearsal.forks import run_forked
from megatron_npu.rehearsal.job import Job
from megatron_npu.rehearsal.player import Played
from megatron_npu.rehearsal.profile import write_profile
from megatron_npu.rehearsal.report import Finding, Report
from megatron_npu.rehearsal.request import Request


@dataclass(frozen=True)
class Rehearsal:
    """A job's played stages, before any time is modelled."""

    job: Job
    stages: list[Played]

    @property
    def recordings(self) -> list[Recording]:
        return [stage.recording for stage in self.stages]


def validate(request: Request) -> tuple[Job, list[str]]:
    """Return the job, and what it would log about its flags."""
    survey = functools.partial(player.survey, request)
    return run_forked({"The validation": survey}, request.host_memory)[0]


def play_stages(request: Request, job: Job) -> Rehearsal:
    """Play the first rank of each of the job's stages."""
    tasks = {f"Rank {n}": functools.partial(player.play, request, job, n) for n in job.ranks}
    return Rehearsal(job, run_forked(tasks, request.host_memory))


def rehearse(request: Request) -> Report:
    """Return the job's report, and write the files that the request asks for."""
    (job, notes), costs = validate(request), Costs(request.chip)
    if request.profile:
        task = functools.partial(write_profile, request, job.vocabulary, costs)
        run_forked({"The profile": task}, request.host_memory)
    rehearsal = play_stages(request, job)
    notes += _what_is_made_up(request, rehearsal.stages[0].settings)
    if request.trace:
        notes += _write_trace(request, rehearsal, costs)
    return _report(request, rehearsal, costs, notes)


def _report(request: Request, rehearsal: Rehearsal, costs: Costs, notes: list[str]) -> Report:
    job, chip, first = rehearsal.job, request.chip, rehearsal.stages[0]
    settings, stages = first.settings, [played.stage for played in rehearsal.stages]
    seconds = step.seconds_of(rehearsal.recordings, job.repeats, costs)
    total = sum(seconds.values())
    excess = max(max(stage.needed_bytes for stage in stages) - chip.memory, 0)
    samples = job.micro_batches * settings.micro_batch_size * settings.dp
    counts = [_counts(recording, job.repeats) for recording in rehearsal.recordings]
    return Report(
        fits=not excess,
        step_seconds=total,
        mfu=first.flops / (total * request.devices * chip.tflops(settings.dtype) * 1e12),
        seconds=seconds,
        stages=stages,
        chip=chip.name,
        devices=request.devices,
        memory_bytes=chip.memory,
        excess_bytes=excess,
        advice=_advice(request, remedies_for(request, stages, settings)) if excess else [],
        micro_batches=job.micro_batches,
        tokens_per_second=samples * settings.sequence_length / total,
        operations=[_operations(each) for each in counts],
        fallbacks=sorted({why for played in rehearsal.stages for why in played.fallbacks}),
        on_ai_cpu=_findings(counts, lambda x: x.on_ai_cpu if isinstance(x, Kernel) else None),
        host_syncs=_findings(
            counts, lambda x: (x.cause, x.line) if isinstance(x, HostSync) else None
        ),
        notes=notes,
    )


def _advice(request: Request, remedies: list[Remedy]) -> list[str]:
    """Put into words those remedies with which the job still passes its validation."""
    tasks = {
        str(remedy): functools.partial(player.is_valid, remedy.applied_to(request))
        for remedy in remedies
    }
    return list(itertools.compress(tasks, run_forked(tasks, request.host_memory)))


def _counts(recording: Recording, repeats: int) -> collections.Counter[Event]:
    """Return how often the whole step has each event."""
    counts = collections.Counter(recording.events)
    for event in recording.repeated:
        counts[event] += repeats
    return counts


def _operations(counts: collections.Counter[Event]) -> dict[str, int]:
    launches: collections.Counter[str] = collections.Counter()
    for event, count in counts.items():
        if isinstance(event, Kernel):
            launches[event.name] += count * event.work.launches
    return dict((+launches).most_common())


def _findings(
    stages: list[collections.Counter[Event]], place_of: Callable[[Event], tuple[str, str] | None]
) -> list[Finding]:
    most: collections.Counter[tuple[str, str]] = collections.Counter()
    for counts in stages:
        own: collections.Counter[tuple[str, str]] = collections.Counter()
        for event, count in counts.items():
            if place := place_of(event):
                own[place] += count
        most |= own
    return [Finding(what, line, count) for (what, line), count in most.most_common()]


def _what_is_made_up(request: Request, settings: Settings) -> Iterator[str]:
    yield "Every sample has the full length. Nothing is loaded, evaluated or saved."
    if settings.experts and request.routing_skew == 1:
        yield "Routing is taken to be even. Real routing needs more memory: try --routing-skew."
    elif settings.experts:
        yield f"The busiest experts' rank gets {request.routing_skew:g} times its share of tokens."


def _write_trace(request: Request, rehearsal: Rehearsal, costs: Costs) -> list[str]:
    """Write the trace, and return a note if it holds only some of the micro-batches."""
    assert request.trace is not None
    job = rehearsal.job
    repeats = min(job.repeats, step.most_repeats(rehearsal.recordings, trace.MOST_EVENTS))
    trace.write_trace(request.trace, step.timelines(rehearsal.recordings, repeats, costs))
    if repeats == job.repeats:
        return []
    left_out = (
        (job.micro_batches - job.rehearsed_micro_batches) // job.repeats * (job.repeats - repeats)
    )
    return [f"The trace leaves out {left_out} micro-batches of the steady state, for its size."]
