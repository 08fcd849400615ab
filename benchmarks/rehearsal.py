"""Compare rehearsals with runs that were recorded on Ascend hardware, and fit the clock to them.

    megatron-npu emulate -- python -m benchmarks.rehearsal RUNS.jsonl

Each line of the file is one run: its `name`, `devices`, `flags` and `step_ms`, and in `memory_mib`
the `resting` and `first_peak` of some ranks. The runs are taken to be on the default chip.
"""

import json
import sys
from pathlib import Path

import numpy

import megatron_npu
from megatron_npu.backends.chips import ALIASES, CHIPS
from megatron_npu.rehearsal.clock.costs import Constants, Costs
from megatron_npu.rehearsal.clock.step import timelines
from megatron_npu.rehearsal.request import Request

CHIP = CHIPS[ALIASES["A2"]]
# The host's time for a launch is not fitted, because only one of the runs is bound by it.
FIRST_GUESS = {"matmul": 0.8, "attention": 0.55, "memory": 0.65, "link": 0.7, "collective": 1e-4}
SHARES = ("matmul", "attention", "memory", "link")  # which cannot exceed 1
# How strongly the fit is drawn to that guess: a constant that is e times off weighs like a run
# that is this far off. Thirteen runs do not tell all five constants apart.
PULL = 0.1
CLOSE = 0.1
ROUNDS = 5


def constants_of(logarithms):
    return Constants(**dict(zip(FIRST_GUESS, numpy.exp(logarithms).tolist(), strict=True)))


def errors(runs, logarithms):
    """Return the logarithm of each run's modelled step over its recorded one."""
    costs = Costs(CHIP, constants_of(logarithms))
    steps = [
        max(stage.end for stage in timelines(each.recordings, each.job.repeats, costs))
        for _, each in runs
    ]
    return numpy.log(numpy.array(steps) * 1000 / [run["step_ms"] for run, _ in runs])


def fit(runs):
    """Return the logarithms of the constants, by Gauss-Newton steps from the first guess."""
    guess = numpy.log(list(FIRST_GUESS.values()))
    highest = numpy.array([0.0 if name in SHARES else numpy.inf for name in FIRST_GUESS])
    point, identity = guess, numpy.eye(len(FIRST_GUESS))
    for _ in range(ROUNDS):
        here = errors(runs, point)
        slopes = numpy.array([(errors(runs, point + 0.05 * x) - here) / 0.05 for x in identity]).T
        # These weights make it the absolute errors that count, and not their squares.
        weights = numpy.sqrt(CLOSE / numpy.maximum(abs(here), CLOSE))
        system = numpy.vstack([weights[:, None] * slopes, PULL * identity])
        wanted = -numpy.r_[weights * here, PULL * (point - guess)]
        step = numpy.linalg.lstsq(system, wanted, rcond=None)[0]
        point = numpy.minimum(point + step, highest)
    return point


def print_memory(run, rehearsal):
    stages = {played.stage.rank: played.stage for played in rehearsal.stages}
    print(run["name"])
    for recorded in run["memory_mib"]:
        # The stages have consecutive ranks, and each of a stage's holds what its first does.
        stage = stages[max(rank for rank in stages if rank <= recorded["rank"])]
        ours = {
            "resting": stage.resting_bytes / 2**20,
            "first_peak": stage.first_peak_bytes / 2**20,
        }
        sizes = (
            f"{key} {recorded[key]}, ours {n:.0f} ({n / recorded[key] - 1:+.1%})"
            for key, n in ours.items()
        )
        print(f"  rank {recorded['rank']}, MiB: {'; '.join(sizes)}", flush=True)


def print_times(runs):
    logarithms = numpy.log([getattr(Constants(), name) for name in FIRST_GUESS])
    shipped = numpy.expm1(errors(runs, logarithms))
    print(f"\nFitted to all runs: {constants_of(fit(runs))}")
    print("The step's error with the constants that we ship, and with the run left out of the fit:")
    left_out = []
    for index, (run, _) in enumerate(runs):
        others = runs[:index] + runs[index + 1 :]
        left_out.append(numpy.expm1(errors([runs[index]], fit(others)))[0])
        figures = f"{run['step_ms']:6} ms{shipped[index]:+8.1%}{left_out[-1]:+8.1%}"
        print(f"  {run['name']:36}{figures}", flush=True)
    means = f"{numpy.abs(shipped).mean():8.1%}{numpy.abs(left_out).mean():8.1%}"
    print(f"  {'mean of the absolute errors':45}{means}")


def main(path):
    megatron_npu.exec_adaptation()
    from megatron_npu.rehearsal.rehearsal import play_stages, validate

    runs = []
    for run in map(json.loads, Path(path).read_text().splitlines()):
        request = Request(tuple(run["flags"].split()), run["devices"], CHIP)
        runs.append((run, play_stages(request, validate(request)[0])))
        print_memory(*runs[-1])
    print_times(runs)


if __name__ == "__main__":
    main(*sys.argv[1:])
