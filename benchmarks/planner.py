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
    from tests.harness.ranks import adapted_ranks
    from tests.planner import runs

    model = runs.model_flags(4, 256, 256, 4096) + " --bf16" * on_emulator
    repeats = (
        f"--prof-warmup-times 2 --prof-repeat-times {1 if on_emulator else 25} --prof-mbs-limit 8"
    )
    with contextlib.closing(adapted_ranks(2)) as pool, tempfile.TemporaryDirectory() as folder:
        pool.call(runs.profile, folder, f"{model} {repeats}")
        plans = {"ranked first": runs.plans(folder, f"{JOB} --top 1")[0]}
        plans |= {
            flags: runs.plans(folder, f"{JOB} --exactly {flags}")[0] for flags in runs.LAYOUTS
        }
        rounds = [
            [
                runs.measure(pool, model, plan, 2 if on_emulator else 5)[on_emulator]
                for plan in plans.values()
            ]
            for _ in range(1 if on_emulator else ROUNDS)
        ]
    measured, errors = [*map(statistics.median, zip(*rounds, strict=True))], []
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
