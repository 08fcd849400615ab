import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy
from megatron.core.tensor_parallel import random

from tests.harness import workload
from tests.harness.job import Job
from tests.support import DEVICE, Calls, assert_close

SLOW_ON_AN_NPU = {"aten::index", "aten::index_put_", "aten::_index_put_impl_", "aten::nonzero"}


def shard(tensor, dim):
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def compare_cross_entropy(dtype, fused):
    with workload.model_parallel(tp=2):
        generator = torch.Generator().manual_seed(0)
        logits = (3 * torch.randn(6, 3, 16, generator=generator)).to(dtype)
        logits[..., ::8] = -torch.inf  # padding of the vocabulary, in each rank's first column
        target = torch.randint(8, (6, 3), generator=generator) * 2 + 1
        upstream = torch.randn(6, 3, generator=generator)
        mine = shard(logits, -1).contiguous().to(DEVICE).requires_grad_()
        function, group = tensor_parallel.vocab_parallel_cross_entropy, []
        if fused:
            function = fused_vocab_parallel_cross_entropy
            group = [parallel_state.get_tensor_model_parallel_group()]
        with Calls() as calls:
            loss = function(mine.clone(), target.to(DEVICE), *group)
            forward = set(calls.counts)
            loss.backward(upstream.to(DEVICE))
        assert not SLOW_ON_AN_NPU & (forward if fused else set(calls.counts))
        exact = logits.double().requires_grad_()
        expected = F.cross_entropy(exact.permute(0, 2, 1), target, reduction="none")
        expected.backward(upstream.double())
        assert_close(loss, expected)
        assert_close(mine.grad, shard(exact.grad, -1), dtype)


@pytest.mark.parametrize(
    ("dtype", "fused"), [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)]
)
def test_cross_entropy_over_two_ranks_equals_pytorchs(ranks, dtype, fused):
    ranks(2).call(compare_cross_entropy, dtype, fused)


def compare_embedding(scatter):
    with workload.model_parallel(tp=2):
        generator = torch.Generator().manual_seed(0)
        table, tokens = (
            torch.randn(16, 8, generator=generator),
            torch.randint(16, (3, 6), generator=generator),
        )
        layer = tensor_parallel.VocabParallelEmbedding(
            16,
            8,
            init_method=torch.nn.init.zeros_,
            reduce_scatter_embeddings=scatter,
            config=workload.make_config(Job(tp=2)),
        )
        layer.weight.data.copy_(shard(table, 0))
        with Calls() as calls:
            output = layer(tokens.to(DEVICE))
            output.square().sum().backward()
        assert not SLOW_ON_AN_NPU & set(calls.counts)
        expected = table.requires_grad_()[tokens]
        expected.square().sum().backward()
        assert_close(output, shard(expected.transpose(0, 1), 0) if scatter else expected)
        assert_close(layer.weight.grad, shard(table.grad, 0))


@pytest.mark.parametrize("scatter", [False, True])
def test_embedding_over_two_ranks_equals_one_table(ranks, scatter):
    ranks(2).call(compare_embedding, scatter)


def test_rng_state_can_be_restored(model_parallel):
    state = random._get_cuda_rng_state()
    first = torch.rand(8, device="cuda")
    assert not torch.equal(torch.rand(8, device="cuda"), first)
    random._set_cuda_rng_state(state)
    assert torch.equal(torch.rand(8, device="cuda"), first)


@pytest.mark.npu
def test_graph_safe_rng_state_can_be_restored(model_parallel):
    original = random._get_cuda_rng_state(graph_safe=True)
    state = random._get_cuda_rng_state(clone=True, graph_safe=True)
    first = torch.rand(8, device="cuda")
    random._set_cuda_rng_state(state, graph_safe=True)
    assert torch.equal(torch.rand(8, device="cuda"), first)
    random._set_cuda_rng_state(original, graph_safe=True)


def test_recomputation_drops_the_same_elements(model_parallel, caplog):
    def dropout(x):
        with tensor_parallel.get_cuda_rng_tracker().fork():
            return F.dropout(x, 0.5)

    x = torch.ones(64, device=DEVICE, requires_grad=True)
    y = tensor_parallel.checkpoint(dropout, False, x)
    dropout(x)  # moves the stream on
    y.sum().backward()
    assert torch.equal(x.grad, y)
    assert "CPU RNG state changed" not in caplog.text
