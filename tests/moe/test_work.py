"""What a sparse layer asks of the device, counted on the emulator."""

import pytest

from benchmarks.moe import count_layer
from tests.moe.layers import DISPATCHERS, GROUPED, sparse
from tests.support import needs_emulator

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
    assert few.operations["npu_grouped_matmul"] == 6
    assert not most.waits
    assert not {*SLOW, "stack", "cat", "clone", "sort"} & few.operations.keys()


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
    assert not SLOW & few.operations.keys()
