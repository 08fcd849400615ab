"""The memory of the output layer and the loss: `python -m benchmarks.loss`."""

import contextlib

from benchmarks.dense import DENSE
from benchmarks.memory import EXACT_MALLOC, growth
from benchmarks.sides import OURS, STOCK, start

HEAD = DENSE.but(layers=1, vocabulary=131072, length=4096)


def head_memory(job):
    """Return the MiB of a forward and backward pass of a model whose layers are taken out."""
    from tests.harness import workload

    with workload.layout(job):
        trainer = workload.Trainer(job)
        del trainer.models[0].decoder.layers[:]
        return growth(lambda: trainer.forward_backward(0))


def measure():
    """Print and return that memory for upstream Megatron and for us."""
    jobs = {
        STOCK: HEAD.but(impl="local"),
        OURS: HEAD.but(config={"gradient_accumulation_fusion": True}),
    }
    print("\nOutput layer and loss, 128k vocabulary, 4k tokens, in fp32")
    results = {}
    for name, job in jobs.items():
        with contextlib.closing(start(name, **EXACT_MALLOC)) as ranks:
            results[name] = ranks.call(f"{__spec__.name}:head_memory", job)
        print(f"{name:18}{results[name]:7.0f} MiB", flush=True)
    return results


if __name__ == "__main__":
    measure()
