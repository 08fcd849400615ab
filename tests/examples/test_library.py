"""The example of library use."""

import torch

from examples import library
from tests.support import ON_NPU, Calls


def test_it_learns_on_fused_kernels_and_leaves_frozen_weights_alone(model_parallel):
    model, optimizer = library.build()
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    with Calls() as calls:
        losses = list(library.train(model, optimizer, steps=8))
    assert losses[-1] < losses[0] - 0.5
    for name, weight in model.named_parameters():
        assert torch.equal(weight, before[name]) == ("embedding" in name or "layers.0" in name)
    assert ("npu_fusion_attention" in calls.npu) == ON_NPU
