"""What a whole iteration asks of the device. Counts are exact, so any rise is a regression."""

from unittest import mock

import pytest

from benchmarks.count import count
from megatron_npu.emulator.tally import Tally
from tests.harness.pretraining import printed_and_weights
from tests.skips import needs_emulator, needs_training
from tests.training.scripts import STYLES, data_flags

pytestmark = [pytest.mark.npu, needs_emulator, needs_training]


@pytest.mark.parametrize(
    ("operations", "host_syncs"),
    [
        pytest.param(710, 4, marks=pytest.mark.releases(before="0.13", reason="its target")),
        pytest.param(681, 4, marks=pytest.mark.releases(since="0.21", reason="its target")),
    ],
)
def test_the_count_workload(operations, host_syncs):
    assert count() == (operations, host_syncs)


def waits_of_an_iteration(flags):
    from megatron.training import training

    marks, step = [], training.train_step

    def marking(*args, **kwargs):
        marks.append(tally.counts.waits.total())
        return step(*args, **kwargs)

    with Tally() as tally, mock.patch.object(training, "train_step", marking):
        printed_and_weights(flags)
    return marks[3] - marks[2]


@pytest.mark.parametrize(
    "host_syncs",
    [
        pytest.param(5, marks=pytest.mark.releases(before="0.21", reason="its target")),
        pytest.param(4, marks=pytest.mark.releases(since="0.21", reason="its target")),
    ],
)
def test_on_two_replicas_the_waits_do_not_grow_with_the_micro_batches(pretrainers, host_syncs):
    flags = f"{STYLES['llama']} {data_flags()} --bf16 --eval-iters 0 --num-layers 1"
    few, many = (
        pretrainers.call_all(waits_of_an_iteration, f"{flags} --global-batch-size {size}")
        for size in (4, 12)
    )
    assert few == many
    assert max(many) <= host_syncs
