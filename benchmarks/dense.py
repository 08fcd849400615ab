"""Time the dense workload on the CPU, beside its peers: `python -m benchmarks.dense`."""

from benchmarks.sides import OURS, STOCK, TRANSFORMERS, parse_runs, show, time_sides
from tests.harness.job import Job

DENSE = Job(
    layers=4,
    hidden=512,
    ffn=1408,
    heads=8,
    groups=2,
    vocabulary=8192,
    length=2048,
    micro_batch=1,
    global_batch=1,
    init_std=0.02,
    steps=7,
)


def measure(runs):
    """Print and return each side's step time and peak memory."""
    results = time_sides(DENSE, (TRANSFORMERS, STOCK, OURS), runs)
    show("Dense workload", results)
    return results


if __name__ == "__main__":
    measure(parse_runs(__doc__))
