"""Count the bytes of weights and of Adam's moments that a rank holds under FSDP, after one step."""

import contextlib
import tempfile
from pathlib import Path

from tests.harness.job import Job
from tests.harness.ranks import adapted_ranks

MODEL = Job(layers=4, hidden=512, ffn=1408, heads=8, vocabulary=8192, micro_batch=1, global_batch=4)
RANKS = 4


def held_megabytes(job):
    """Train one step, and return the MB of this rank's weights and of its moments."""
    from megatron_npu.ops import flat
    from tests.harness import workload

    def megabytes(tensors):
        storages = (flat.local(tensor).untyped_storage() for tensor in tensors)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) / 1e6

    with workload.layout(job):
        trainer = workload.Trainer(job)
        trainer.step(0)
        moments = [
            t for state in trainer.optimizer.optimizer.state.values() for t in state.values()
        ]
        return megabytes(trainer.models[0].parameters()), megabytes(moments)


def measure():
    """Print what the fullest rank holds without sharding, and under FSDP2 and FSDP1."""
    print(f"\nMB held by the fullest of {RANKS} CPU ranks\n{'':24}{'weights':>10}{'moments':>10}")
    with contextlib.closing(adapted_ranks(RANKS)) as ranks, tempfile.TemporaryDirectory() as folder:
        jobs = {"unsharded": MODEL}
        for size in (1, 2, 4):
            path = Path(folder, f"{size}.yaml")
            path.write_text(f"sharding_size: {size}")
            jobs[f"FSDP2 over {size}"] = MODEL.but(fsdp=True, config={"fsdp2_config_path": path})
        jobs[f"FSDP1 over {RANKS}"] = MODEL.but(fsdp=True, config={"use_fsdp1": "param_dtype=fp32"})
        for name, job in jobs.items():
            weights, moments = max(ranks.call_all("benchmarks.sharding:held_megabytes", job))
            print(f"{name:24}{weights:10.1f}{moments:10.1f}", flush=True)


if __name__ == "__main__":
    measure()
