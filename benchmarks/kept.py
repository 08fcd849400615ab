"""What a layer of Llama 3 8B keeps for its backward pass.

megatron-npu emulate -- python -m benchmarks.kept
"""

import torch

import megatron_npu
from megatron_npu.backends.groups import init_process_group
from tests.harness.job import Job

LLAMA = Job(dtype="bfloat16", layers=1, hidden=4096, ffn=14336, heads=32, groups=8, length=16)
FLAGS = {"recompute_norm": True, "recompute_activation_function": True}


def kept_by_a_layer(job, number=1):
    """Return the bytes for each token that a layer's graph holds after its forward pass.

    Those are all the tensors that it has saved, its input too, but for weights and constants.
    """
    from tests.harness import workload

    def kept(batch):
        storages = set()

        def note(tensor):
            storages.add(tensor.untyped_storage())
            return tensor

        x = torch.randn(job.length, batch, job.hidden).to(dtype).cuda().requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model.decoder.layers[number - 1](x, attention_mask=None, **angles)
        return sum(storage.nbytes() for storage in storages)

    with workload.layout(job):
        dtype = getattr(torch, job.dtype)
        model = workload.make_model(job.but(config=job.config | {"perform_initialization": False}))
        model.to(dtype)
        angles = (
            {"rotary_pos_emb": model.rotary_pos_emb(job.length)} if job.style == "llama" else {}
        )
        return (kept(2) - kept(1)) / job.length


if __name__ == "__main__":
    megatron_npu.exec_adaptation()
    init_process_group()
    for name, config in (("By default", {}), ("With both flags", FLAGS)):
        print(f"{name}: {kept_by_a_layer(LLAMA.but(config=config)) / 1024:.1f} KiB for each token")
