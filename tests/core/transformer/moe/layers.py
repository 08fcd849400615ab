"""Build one sparse layer, and compute what it should with a loop over tokens."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state

from tests.harness import workload
from tests.harness.job import Job

GROUPED = {"moe_grouped_gemm": True}
DISPATCHERS = {name: {"moe_token_dispatcher_type": name} for name in ("allgather", "alltoall")}


def sparse(experts=4, topk=2, **moe):
    return Job(
        moe={"num_moe_experts": experts, "moe_router_topk": topk, **moe}, ffn=32, global_batch=4
    )


def make_layer(job):
    return workload.make_model(job.but(layers=1)).decoder.layers[0].mlp


def set_experts(layer, fc1, fc2):
    """Give the layer its share of whole weights, [experts, 2 * ffn, hidden] and back."""
    size = parallel_state.get_expert_tensor_parallel_world_size()
    rank = parallel_state.get_expert_tensor_parallel_rank()
    shards = {
        "linear_fc1": fc1.unflatten(1, (2, size, -1))[:, :, rank].flatten(1, 2),
        "linear_fc2": fc2.unflatten(2, (size, -1))[:, :, rank],
    }
    weights = []
    for name, shard in shards.items():
        for local, expert in enumerate(layer.local_expert_indices):
            if hasattr(layer.experts, "local_experts"):
                weight = getattr(layer.experts.local_experts[local], name).weight
            else:
                weight = getattr(getattr(layer.experts, name), f"weight{local}")
            weight.data.copy_(shard[expert])
            weights.append(weight)
    return weights


def token_by_token(tokens, router, fc1, fc2, topk):
    outputs = []
    for token in tokens:
        logits, experts = (router @ token).topk(topk)
        total = 0
        for p, expert in zip(logits.softmax(0), experts, strict=True):
            gate, up = (fc1[expert] @ token).chunk(2)
            total = total + p * (fc2[expert] @ (F.silu(gate) * up))
        outputs.append(total)
    return torch.stack(outputs)


def results_and_expected(job, lopsided=False):
    """Pairs of what the layer gives and what the loop does: output, then every gradient.

    With `lopsided` all tokens choose the first experts.
    """
    config = workload.make_config(job)
    experts, topk, dtype = config.num_moe_experts, config.moe_router_topk, config.params_dtype
    layer, generator = make_layer(job), torch.Generator().manual_seed(0)
    rank, size = dist.get_rank(), dist.get_world_size()

    def random(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator) * scale).to(dtype).double()

    tokens, upstream = random(size, 12, job.hidden), random(size, 12, job.hidden)
    fc1, fc2 = (
        random(experts, *s, scale=0.2) for s in ((2 * job.ffn, job.hidden), (job.hidden, job.ffn))
    )
    router = random(experts, job.hidden, scale=0.2)
    if lopsided:
        tokens[..., 0], router[:, 0] = 4, torch.where(torch.arange(experts) < topk, 4, -4)
    exact = [x.requires_grad_() for x in (tokens, router, fc1, fc2)]
    expected = token_by_token(tokens.flatten(0, 1), router, fc1, fc2, topk).view_as(tokens)
    d_tokens, d_router, d_fc1, d_fc2 = torch.autograd.grad(expected, exact, upstream)

    layer.router.weight.data.copy_(router)
    weights = set_experts(layer, fc1.detach(), fc2.detach())
    x = tokens[rank].detach().to(dtype).view(6, 2, -1).cuda().requires_grad_()
    output, _ = layer(x)
    output.backward(upstream[rank].to(dtype).view_as(x).cuda())
    dist.all_reduce(layer.router.weight.grad)
    pairs = [
        (output.flatten(0, 1), expected[rank]),
        (x.grad.flatten(0, 1), d_tokens[rank]),
        (layer.router.weight.grad, d_router),
    ]
    # Loading the gradients as weights shards them in the same way.
    grads = [weight.grad.clone() for weight in weights]
    set_experts(layer, d_fc1, d_fc2)
    return [
        *pairs,
        (torch.cat([g.flatten() for g in grads]), torch.cat([w.flatten() for w in weights])),
    ]
