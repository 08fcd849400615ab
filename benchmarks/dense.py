"""Time the dense workload on the CPU, adapted and stock: `python -m benchmarks.dense`."""

from benchmarks.sides import parse_runs, time_both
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

if __name__ == "__main__":
    time_both("Dense workload", DENSE, {}, parse_runs(__doc__))
