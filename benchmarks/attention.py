"""Measure attention's memory, on the CPU or under `megatron-npu emulate`."""

import contextlib

from benchmarks.dense import DENSE
from benchmarks.memory import EXACT_MALLOC, growth
from tests.harness.job import Job
from tests.harness.ranks import adapted_ranks

LENGTHS = (2048, 8192, 32768)
LAYER = Job(layers=1, hidden=128, heads=2, groups=1, micro_batch=1)
MLA = {
    "multi_latent_attention": True,
    "num_query_groups": 2,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_head_dim": 64,
    "qk_pos_emb_head_dim": 32,
    "v_head_dim": 64,
}
VARIANTS = {
    "causal": LAYER,
    "dropout": LAYER.but(dropout=0.1),
    "window of 1024": LAYER.but(config={"sliding_window": 1024}),
    "ALiBi": LAYER.but(positions="alibi"),
    "MLA": LAYER.but(config=MLA),
}


def layer_memory(job):
    """Return the MiB that one attention layer's forward and backward pass take."""
    import torch

    from tests.harness import workload

    def attend(length):
        x = torch.randn(length, 1, job.hidden, device="cuda", requires_grad=True)
        layer(x, None)[0].backward(x)

    with workload.layout(job):
        layer = workload.make_model(job).decoder.layers[0].self_attention
        attend(64)  # the first pass loads code and fills caches
        return growth(lambda: attend(job.length))


def activation_memory(job):
    """Return the MiB of a model's forward and backward pass, above its weights and gradients."""
    from tests.harness import workload
    from tests.harness.batches import model_inputs

    def run():
        (tokens,) = workload.micro_batches(job, 0)
        model(**model_inputs(job, tokens.cuda())).mean().backward()

    with workload.layout(job):
        (model,) = workload.Trainer(job).wrapped
        run()
        return growth(run)


def measure():
    """Print the memory of each kind of attention by length, and of each context-parallel mode."""
    with contextlib.closing(adapted_ranks(1, OMP_NUM_THREADS="2", **EXACT_MALLOC)) as one:
        print("\nOne attention layer, forward and backward, in fp32: MiB")
        print(f"{'tokens':16}" + "".join(f"{length:>9}" for length in LENGTHS))
        for name, job in VARIANTS.items():
            row = (one.call(f"{__spec__.name}:layer_memory", job.but(length=n)) for n in LENGTHS)
            print(f"{name:16}" + "".join(f"{cell:9.0f}" for cell in row), flush=True)
        print(f"The process's peak: {one.call('benchmarks.sides:peak_megabytes'):.0f} MiB")
        job = DENSE.but(length=4096, config={"gradient_accumulation_fusion": True})
        alone = one.call(f"{__spec__.name}:activation_memory", job)

    print(f"\nActivations per rank of the dense model at 4096 tokens\n{'CP=1':20}{alone:6.0f} MiB")
    with contextlib.closing(adapted_ranks(2, **EXACT_MALLOC)) as two:
        for mode in ("p2p", "a2a", "all_gather"):
            split = job.but(cp=2, config=job.config | {"cp_comm_type": mode})
            most = max(two.call_all(f"{__spec__.name}:activation_memory", split))
            print(f"{f'CP=2, {mode}':20}{most:6.0f} MiB{most / alone:6.2f}", flush=True)


if __name__ == "__main__":
    measure()
