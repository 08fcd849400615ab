"""Measure MoE layers.

`python -m benchmarks.moe` times a model with 64 experts on the CPU, with and without the
adaptation. Under `megatron-npu emulate` it counts one layer's operations and host syncs instead.
"""

import os

from benchmarks.sides import OURS, STOCK, parse_runs, show, time_sides
from megatron_npu.backends import EMULATOR_VARIABLE
from tests.harness.job import Job
from tests.harness.ranks import adapted_ranks

ROUTING = {"moe_router_topk": 4, "moe_aux_loss_coeff": 0.01}
SPARSE = Job(
    layers=4,
    hidden=256,
    ffn=128,
    heads=8,
    vocabulary=4608,
    length=512,
    micro_batch=1,
    global_batch=2,
    init_std=0.02,
    steps=7,
    moe={"num_moe_experts": 64, **ROUTING},
)
GROUPED = {"moe_grouped_gemm": True, "gradient_accumulation_fusion": True}


def measure(runs):
    """Print the step time of the model with 64 experts, for upstream Megatron and for us."""
    config = GROUPED | {"moe_token_dispatcher_type": "alltoall"}
    show("64 experts", time_sides(SPARSE, (STOCK, OURS), runs, config))


def count_layer(job):
    """Count one forward and backward pass of an MoE layer that is set up to train."""
    import torch

    from megatron_npu.emulator.tally import Tally
    from tests.harness import workload

    with workload.layout(job):
        trainer = workload.Trainer(job.but(layers=1))
        layer = trainer.models[0].decoder.layers[0].mlp
        shape, dtype = (job.length, job.micro_batch, job.hidden), trainer.config.params_dtype
        x = torch.randn(shape, dtype=dtype).cuda()
        for _ in range(2):  # the first pass fills caches
            with Tally() as tally:
                layer(x.detach().requires_grad_())[0].backward(x)
    return tally.counts


def totals(job):
    counts = count_layer(job)
    return f"{counts.operations.total()} ({counts.waits.total()})"


def print_counts():
    """Print one layer's counts for each dispatcher, expert-parallel size and number of experts."""
    print("One MoE layer, forward and backward, in bf16 on the emulator: operations (host syncs)")
    print(f"{'':24}{'8 experts':>14}{'64 experts':>14}")
    for size in (1, 2):
        ranks = adapted_ranks(size)
        try:
            for dispatcher in ("allgather", "alltoall"):
                layout = {
                    "moe_token_dispatcher_type": dispatcher,
                    "expert_model_parallel_size": size,
                }
                job = SPARSE.but(
                    dtype="bfloat16", distributed_optimizer=True, config=GROUPED | layout
                )
                jobs = (job.but(moe={"num_moe_experts": n, **ROUTING}) for n in (8, 64))
                cells = [ranks.call("benchmarks.moe:totals", job) for job in jobs]
                print(f"{f'{dispatcher}, EP={size}':24}" + "".join(f"{cell:>14}" for cell in cells))
        finally:
            ranks.close()


if __name__ == "__main__":
    runs = parse_runs(__doc__)
    if EMULATOR_VARIABLE in os.environ:
        print_counts()
    else:
        measure(runs)
