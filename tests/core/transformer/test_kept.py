"""A layer keeps what its backward pass reads, and nothing else."""

import pytest
import torch

from benchmarks.kept import kept_by_a_layer
from megatron_npu.ops.rotary import rotary
from tests.harness.job import Job
from tests.support import DEVICE


@pytest.mark.npu
@pytest.mark.parametrize("impl", ["transformer_engine", "local"])
def test_a_llama_layer(impl):
    job = Job(impl=impl, dtype="bfloat16")
    keys = job.hidden // job.heads * job.groups
    around_the_norms, attention, mlp = 4 * job.hidden, 2 * job.hidden + 2 * keys, 3 * job.ffn
    statistics = 2 + 2 * 8 * job.heads  # of the norms, and of the softmax in its lanes
    assert kept_by_a_layer(job) == 2 * (around_the_norms + attention + mlp) + 4 * statistics


@pytest.mark.each_backend
@pytest.mark.parametrize("width", [16, 8], ids=["whole", "partial"])
def test_rope_keeps_only_its_angles(width):
    x, saved = torch.randn(6, 2, 4, 16, device=DEVICE, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: None):
        rotary(x, torch.randn(6, 1, 1, width, device=DEVICE))
    assert [each.shape for each in saved] == [(6, 1, 1, width)] * 2
