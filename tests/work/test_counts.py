"""What a whole iteration asks of the device. Counts are exact, so any rise is a regression."""

from unittest import mock

import pytest

from benchmarks.count import count
from megatron_npu.emulator.tally import Tally
from tests.harness.pretraining import printed_and_weights
from tests.support import needs_emulator, needs_training, release_in
from tests.training.scripts import STYLES, data_flags

pytestmark = [pytest.mark.npu, needs_emulator, needs_training]


@pytest.mark.skipif(release_in("0.13", "0.21"), reason="the targets are for 0.12 and 0.21")
def test_the_count_workload():
    assert count() == (829 if release_in(before="0.13") else 805, 6)


def waits_of_an_iteration(flags):
    from megatron.training import training

    marks, step = [], training.train_step

    def marking(*args, **kwargs):
        marks.append(tally.counts.waits.total())
        return step(*args, **kwargs)

    with Tally() as tally, mock.patch.object(training, "train_step", marking):
        printed_and_weights(flags)
    return marks[3] - marks[2]


def test_on_two_replicas_the_waits_do_not_grow_with_the_micro_batches(pretrainers):
    flags = f"{STYLES['llama']} {data_flags()} --bf16 --eval-iters 0 --num-layers 1"
    few, many = (
        pretrainers.call_all(waits_of_an_iteration, f"{flags} --global-batch-size {size}")
        for size in (4, 12)
    )
    assert few == many
    assert max(many) <= 6
