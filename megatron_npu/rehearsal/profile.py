"""Write the planner's profile from a rehearsal: its own profiler, with the modelled clock."""

import dataclasses

from megatron_npu.backends import cluster
from megatron_npu.backends.redirect import assign
from megatron_npu.planner.profiler import meters, sweep
from megatron_npu.planner.profiler.settings import ProfilerSettings
from megatron_npu.rehearsal import made_up
from megatron_npu.rehearsal.clock.costs import Costs
from megatron_npu.rehearsal.clock.timeline import play
from megatron_npu.rehearsal.device.rank import become_rank
from megatron_npu.rehearsal.device.recorder import Recorder
from megatron_npu.rehearsal.request import Request

_MICRO_BATCH_SIZES = (1, 2, 4, 8)
_ANY_TIMEOUT = 600  # seconds, which no imagined peer ever takes


class _Clock:
    """Stands in for the `time` module. The profiler synchronises before it reads the time."""

    def __init__(self, recorder: Recorder, costs: Costs) -> None:
        self._recorder, self._costs, self._seconds = recorder, costs, 0.0

    def perf_counter(self) -> float:
        (timeline,) = play({0: self._recorder.take()}, self._costs)
        self._seconds += timeline.end
        return self._seconds


def write_profile(request: Request, vocabulary: int, costs: Costs) -> None:
    """Profile the job's model as the first of its ranks. This needs a process of its own."""
    assert request.profile is not None
    recorder, _ = become_rank(0, request)
    cluster.set_defaults(_ANY_TIMEOUT)
    made_up.make_up_routing(1.0)
    assign(meters, time=_Clock(recorder, costs))
    settings = ProfilerSettings(request.profile, "model", "all", 1, [1], _MICRO_BATCH_SIZES)
    flags = ["--vocab-size", str(vocabulary), *request.flags]  # of which the job's own wins
    profile = sweep.measure_profile(settings, flags)
    hardware = dataclasses.replace(profile.hardware, rehearsed=True)
    dataclasses.replace(profile, hardware=hardware).write(request.profile)
