"""What a sparse layer asks of the device, counted on the emulator."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.moe import count_layer
from tests.core.transformer.moe.layers import DISPATCHERS, GROUPED, sparse
from tests.harness import workload
from tests.skips import needs_emulator

pytestmark = [pytest.mark.npu, needs_emulator]
CONFIG = GROUPED | {"gradient_accumulation_fusion": True}
DROPPING = {"moe_expert_capacity_factor": 1.0}
PADDING = DROPPING | {"moe_pad_expert_input_to_capacity": True}
SLOW = {"index", "index_put_", "_index_put_impl_", "masked_select", "nonzero", "repeat_interleave"}


def job(experts, dispatcher, distributed=True, **config):
    config = CONFIG | DISPATCHERS[dispatcher] | config
    layer = sparse(experts, moe_aux_loss_coeff=0.01)
    return layer.but(dtype="bfloat16", distributed_optimizer=distributed, config=config)


@pytest.mark.parametrize("distributed", [False, True])
@pytest.mark.parametrize("dispatcher", DISPATCHERS)
def test_the_work_does_not_grow_with_the_experts_and_nothing_waits(dispatcher, distributed):
    few, more, most = (count_layer(job(n, dispatcher, distributed)) for n in (8, 64, 256))
    assert few.operations == more.operations == most.operations
    assert [few.operations[f"npu_grouped_matmul{kind}"] for kind in ("", "_add_")] == [4, 2]
    assert not most.waits
    assert not most.on_ai_cpu
    assert not {*SLOW, "stack", "cat", "sort"} & few.operations.keys()


class Readers(TorchDispatchMode):
    """The operators, other than views, that are given a part of one of these storages."""

    def __init__(self, tensors):
        super().__init__()
        self.names, self._storages = set(), {x.untyped_storage().data_ptr() for x in tensors}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        operands = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        if not op.is_view and {x.untyped_storage().data_ptr() for x in operands} & self._storages:
            self.names.add(op.name())
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("distributed", [False, True])
def test_only_the_kernel_reads_the_weights(model_parallel, distributed):
    layer = workload.Trainer(job(8, "alltoall", distributed)).models[0].decoder.layers[0].mlp
    layer.router.weight.data = layer.router.weight.data.clone()  # out of the shared buffer
    x = torch.randn(32, 2, 64).bfloat16().cuda().requires_grad_()
    with Readers(layer.experts.parameters()) as readers:
        layer(x)[0].sum().backward()
    assert readers.names == {"npu::npu_grouped_matmul"}


@pytest.mark.parametrize("capacity", [DROPPING, PADDING], ids=["dropping", "padding"])
@pytest.mark.parametrize("dispatcher", DISPATCHERS)
def test_capacity_adds_no_wait_on_one_rank(dispatcher, capacity):
    assert not count_layer(job(8, dispatcher, **capacity)).waits


@pytest.mark.parametrize(("capacity", "waits"), [({}, 1), (DROPPING, 1), (PADDING, 0)], ids=str)
@pytest.mark.parametrize("dispatcher", DISPATCHERS)
def test_expert_parallelism_waits_at_most_once(ranks, dispatcher, capacity, waits):
    spread = {"expert_model_parallel_size": 2, **capacity}
    few, more = (ranks(2).call(count_layer, job(n, dispatcher, **spread)) for n in (8, 64))
    assert few.operations == more.operations
    assert few.waits.total() == waits
    assert not few.on_ai_cpu
    assert not SLOW & few.operations.keys()
