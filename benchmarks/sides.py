"""Time a workload on the CPU for megatron_npu and its peers, in one run.

All sides see the same batches, and the Megatrons load the same weights. Their runs alternate, so
that a change in the machine's load falls on all.
"""

import argparse
import contextlib
import resource
import statistics
import tempfile
from typing import NamedTuple

from tests.harness.ranks import Ranks, adapted_ranks, stock_ranks

STOCK, TRANSFORMERS, OURS = "Upstream Megatron", "Transformers", "megatron_npu"
TRAIN = "tests.harness.workload:train"
CPU = {"OMP_NUM_THREADS": "2", "MEGATRON_NPU_BACKEND": "cpu"}
WARM_UP_STEPS = 2
STOCK_RUNS = 2  # it is slow, and far from the others


class Result(NamedTuple):
    """A side's median step, its peak memory and its last loss."""

    seconds: float
    megabytes: float
    loss: float


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def parse_runs(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--runs", type=int, default=8, help="runs of each side (default: 8)")
    return parser.parse_args().runs


def start(name, **environment):
    """Start a process of its own for one side."""
    environment = CPU | environment
    if name == TRANSFORMERS:
        return Ranks(
            1, "megatron_npu.backends:hide_torch_npu", environment | {"RANKS_BACKEND": "gloo"}
        )
    return stock_ranks(**environment) if name == STOCK else adapted_ranks(1, **environment)


def time_sides(job, names, runs, config=None):
    """Train the job `runs` times on each named side, and return each side's `Result`.

    `config` holds the fields that only the adapted side can take.
    """
    # As on Megatron's command line, where gradient accumulation fusion is on by default.
    fields = (config or {}) | {"gradient_accumulation_fusion": True}
    jobs = {STOCK: job.but(impl="local"), TRANSFORMERS: job, OURS: job.but(config=fields)}
    seconds, losses = {name: [] for name in names}, {}
    with contextlib.ExitStack() as stack:
        sides = {name: stack.enter_context(contextlib.closing(start(name))) for name in names}
        weights = None
        if STOCK in sides:
            weights = stack.enter_context(tempfile.TemporaryDirectory())
            sides[STOCK].call(TRAIN, jobs[STOCK].but(steps=0, save=weights))
        for run in range(runs):
            for name, ranks in sides.items():
                if name == STOCK and run >= STOCK_RUNS:
                    continue
                train = "benchmarks.llama:train" if name == TRANSFORMERS else TRAIN
                history = ranks.call(train, jobs[name].but(load=weights))
                seconds[name] += history["seconds"][WARM_UP_STEPS:]
                losses[name] = history["loss"][-1]
                ranks.call("gc:collect")
        peaks = {name: ranks.call(f"{__name__}:peak_megabytes") for name, ranks in sides.items()}
    return {n: Result(statistics.median(seconds[n]), peaks[n], losses[n]) for n in names}


def show(title, results):
    """Print the results as a table, with each side's speed relative to the first."""
    print(f"\n{title}, on 2 CPU threads")
    print(f"{'':18}{'step':>9}{'speed':>8}{'peak memory':>13}{'last loss':>11}")
    baseline = next(iter(results.values())).seconds
    for name, (step, memory, loss) in results.items():
        print(f"{name:18}{step:7.2f} s{baseline / step:7.2f}x{memory:10.0f} MB{loss:11.5f}")
    print(end="", flush=True)
