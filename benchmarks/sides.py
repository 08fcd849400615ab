"""Time a workload on the CPU, stock and adapted, in one run.

Both sides load the same weights and see the same batches. Their runs alternate, so that a change
in the machine's load falls on both.
"""

import argparse
import resource
import statistics
import tempfile

from tests.harness.ranks import adapted_ranks, stock_ranks

TRAIN = "tests.harness.workload:train"
THREADS = {"OMP_NUM_THREADS": "2"}
WARM_UP_STEPS = 2


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def parse_runs(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--runs", type=int, default=2, help="runs of each side (default: 2)")
    return parser.parse_args().runs


def time_both(title, job, config, runs):
    """`config` holds the fields that only the adapted side can take."""
    # As on Megatron's command line, where gradient accumulation fusion is on by default.
    ours = job.but(config=config | {"gradient_accumulation_fusion": True})
    sides = {
        "Stock Megatron, local layers": (stock_ranks(**THREADS), job.but(impl="local")),
        "megatron_npu": (adapted_ranks(1, MEGATRON_NPU_BACKEND="cpu", **THREADS), ours),
    }
    seconds = {name: [] for name in sides}
    last_loss = {}
    stock, stock_job = next(iter(sides.values()))
    try:
        with tempfile.TemporaryDirectory() as weights:
            stock.call(TRAIN, stock_job.but(steps=0, save=weights))
            for _ in range(runs):
                for name, (ranks, own_job) in sides.items():
                    history = ranks.call(TRAIN, own_job.but(load=weights))
                    seconds[name] += history["seconds"][WARM_UP_STEPS:]
                    last_loss[name] = history["loss"][-1]
        release = stock.call("pkgutil:resolve_name", "megatron.core:__version__")
        print(f"{title}, Megatron {release}, CPU, 2 threads; median of steps 3 to 7")
        print(f"{'':30}{'step':>9}{'speed':>8}{'peak memory':>13}{'last loss':>11}")
        baseline = statistics.median(next(iter(seconds.values())))
        for name, (ranks, _) in sides.items():
            step = statistics.median(seconds[name])
            memory = ranks.call("benchmarks.sides:peak_megabytes")
            print(
                f"{name:30}{step:7.2f} s{baseline / step:7.2f}x"
                f"{memory:10.0f} MB{last_loss[name]:11.5f}"
            )
    finally:
        for ranks, _ in sides.values():
            ranks.close()
