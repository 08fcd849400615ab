"""Time and memory at ten times the layers and the sequence: `python -m benchmarks.growth`."""

from benchmarks.dense import DENSE
from benchmarks.sides import OURS, TRANSFORMERS, show, time_sides

BASE = DENSE.but(length=1024, steps=4)
SIZES = {
    "4 layers, 1024 tokens": BASE,
    "40 layers, 1024 tokens": BASE.but(layers=40),
    "4 layers, 10240 tokens": BASE.but(length=10240),
}


def measure():
    """Print each size for Transformers and for us.

    Upstream Megatron is left out: its attention scores alone would take 13 GB at that length.
    """
    for title, job in SIZES.items():
        show(title, time_sides(job, (TRANSFORMERS, OURS), runs=1))


if __name__ == "__main__":
    measure()
