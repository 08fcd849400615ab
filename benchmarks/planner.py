"""Compare the planner's predictions with real runs on 2 ranks, and time a large search.

On the CPU it compares step times. Under `megatron-npu emulate` it compares peak memory.
"""

import contextlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from megatron_npu.backends import EMULATOR_VARIABLE

JOB = "--memory 64GiB --global-batch-size 8"
ROUNDS = 3


def compare(on_emulator):
    """Profile a small model, run each planned layout, and print the error of each prediction."""
    from tests.harness.ranks import adapted_ranks
    from tests.planner import runs

    model = runs.model_flags(4, 256, 256, 4096)
    if on_emulator:  # memory does not vary from run to run
        model += " --bf16"
        repeats, steps, round_count = 1, 2, 1
    else:
        repeats, steps, round_count = 25, 5, ROUNDS
    profiling = f"--prof-warmup-times 2 --prof-repeat-times {repeats} --prof-mbs-limit 8"

    def really_run(pool, plan):
        seconds, peak = runs.measure(pool, model, plan, steps)
        return peak if on_emulator else seconds

    with contextlib.closing(adapted_ranks(2)) as pool, tempfile.TemporaryDirectory() as folder:
        pool.call(runs.profile, folder, f"{model} {profiling}")
        plans = {"ranked first": runs.plans(folder, f"{JOB} --top 1")[0]}
        for flags in runs.LAYOUTS:
            plans[flags] = runs.plans(folder, f"{JOB} --exactly {flags}")[0]
        rounds = [[really_run(pool, plan) for plan in plans.values()] for _ in range(round_count)]
    measured = [statistics.median(results) for results in zip(*rounds, strict=True)]
    errors = []
    print(f"\n{'Peak MiB' if on_emulator else 'Seconds a step'}: predicted, measured, error")
    for (name, plan), real in zip(plans.items(), measured, strict=True):
        predicted = max(plan["memory_bytes"]) if on_emulator else plan["step_seconds"]
        errors.append(predicted / real - 1)
        unit = 2**20 if on_emulator else 1
        print(f"{predicted / unit:8.3f}{real / unit:8.3f}{errors[-1]:+8.1%}  {name or 'DP=2'}")
    print(f"Mean error {statistics.mean(map(abs, errors)):.1%}, worst {max(map(abs, errors)):.1%}")
    if not on_emulator:
        print(f"The first plan, {plans['ranked first']['flags']},")
        print(f"took {measured[0] / min(measured):.2f} of the best time")


def time_a_large_search():
    """Print how long `megatron-npu plan` takes for a model of the size of Llama 3 405B."""
    from tests.planner.synthetic import synthetic_profile
    from tests.support import run

    with tempfile.TemporaryDirectory() as folder:
        synthetic_profile().write(Path(folder))
        job, start = "--devices 4096 --memory 64GiB --global-batch-size 2048", time.perf_counter()
        run(sys.executable, "-m", "megatron_npu", "plan", folder, *job.split())
        print(f"126 layers on 4096 devices: planned in {time.perf_counter() - start:.1f} s")


def measure():
    import megatron_npu

    megatron_npu.exec_adaptation()
    compare(EMULATOR_VARIABLE in os.environ)
    time_a_large_search()


if __name__ == "__main__":
    measure()
