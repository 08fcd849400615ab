"""The modelled time of steps whose answer is known."""

import dataclasses
from unittest import mock

import pytest

from megatron_npu.backends.chips import CHIPS
from megatron_npu.rehearsal.clock import step
from megatron_npu.rehearsal.clock.costs import Constants, Costs
from megatron_npu.rehearsal.events import (
    MATMUL,
    Collective,
    HostSync,
    Kernel,
    Recording,
    Transfer,
    Transfers,
    Wait,
    Work,
)

pytestmark = pytest.mark.host

IDEAL = Costs(CHIPS["910B2"], Constants(1, 1, 1, 1, launch=0, collective=0))
MAIN, SIDE = 0, 1
PAIR_BANDWIDTH = 28e9


def gemm(seconds):
    return Kernel(MAIN, "mm", Work(MATMUL, 1, seconds * 376e12, "float16", 0))


def all_reduce(seconds):
    return Collective(SIDE, "all_reduce", "tp", (0, 1), (int(seconds * PAIR_BANDWIDTH),))


def seconds_of(*steps, costs=IDEAL):
    recordings = [Recording(rank, events) for rank, events in enumerate(steps)]
    parts = step.seconds_of(recordings, 0, costs)
    return {kind: round(seconds, 3) for kind, seconds in parts.items() if seconds > 5e-4}


def test_a_collective_costs_only_what_no_kernel_hides():
    start, end = [Wait(SIDE, MAIN, 0), all_reduce(3)], [Wait(MAIN, SIDE, 0), gemm(1)]
    assert seconds_of([gemm(1), *start, *end, gemm(2)]) == {"matmul": 4, "communication": 3}
    assert seconds_of([gemm(1), *start, gemm(2), *end]) == {"matmul": 4, "communication": 1}


def test_kernels_on_two_streams_share_the_device_and_a_copy_does_not():
    copy = Kernel(SIDE, "copy_", Work("other", 1, 0, "float16", 0, host_bytes=int(75e9)))
    assert seconds_of([gemm(2), gemm(1)._replace(stream=SIDE)]) == {"matmul": 3}
    assert seconds_of([gemm(2), copy]) == {"matmul": 2, "other": 1}


def test_a_wait_refers_to_the_work_before_its_event():
    events = [all_reduce(1), all_reduce(5), Wait(MAIN, SIDE, 1), gemm(6)]
    assert seconds_of(events) == {"matmul": 6, "communication": 1}


def test_small_kernels_wait_for_the_host_unless_it_has_run_ahead():
    costs = dataclasses.replace(IDEAL, constants=dataclasses.replace(IDEAL.constants, launch=0.1))
    small, sync = [gemm(0.01)] * 10, HostSync(MAIN, 0, "item", "")
    assert seconds_of([gemm(5), *small], costs=costs) == {"matmul": 5.1, "host": 0.1}
    assert seconds_of([gemm(5), sync, *small], costs=costs) == {"matmul": 5.1, "host": 1.01}


def transfer(is_send, peer):
    stream = 1 + peer  # one for each neighbour
    events = [Wait(stream, MAIN, 0), Transfers(stream, "pp", (Transfer(is_send, peer, 0),))]
    return events if is_send else [*events, Wait(MAIN, stream, 0)]


def forward_passes(stage, stages, micro_batches):
    received = transfer(False, stage - 1) if stage else []
    sent = transfer(True, stage + 1) if stage < stages - 1 else []
    return [*received, gemm(1), *sent] * micro_batches


def test_the_bubble_is_one_pass_for_each_further_stage():
    assert seconds_of(*(forward_passes(n, 4, 6) for n in range(4))) == {"matmul": 6, "bubble": 3}


def test_stages_that_wait_for_each_other_are_named():
    with pytest.raises(RuntimeError, match=r"ranks \[0, 1\] wait for each other"):
        seconds_of(transfer(False, 1), transfer(False, 0))


def test_a_step_that_is_too_long_to_play_is_extrapolated():
    steps = [forward_passes(n, 2, 4) for n in range(2)]
    recordings = [
        Recording(n, events, slice(len(events) // 4, len(events) // 2))
        for n, events in enumerate(steps)
    ]
    with mock.patch.object(step, "MOST_EVENTS", 200):
        seconds = step.seconds_of(recordings, 10**6, IDEAL)
    assert (seconds["matmul"], seconds["bubble"]) == pytest.approx((10**6 + 4, 1), rel=1e-4)


@pytest.mark.parametrize(
    ("chip", "name", "ranks", "expected"),
    [
        ("910B2", "all_gather", range(8), 7 / 8 / 196),
        ("910B2", "all_gather", range(2), 1 / 2 / 28),  # a mesh joins two devices by one link
        ("A3-752T", "all_gather", range(2), 1 / 2 / 196),
        ("910B2", "all_reduce", range(0, 16, 8), 2 * 1 / 2 / 25),
        ("910B2", "reduce_scatter", range(16), 7 / 8 / 196 + 1 / 16 / 25),
        ("910B2", "all_to_all", range(16), 8 / 25),
    ],
)
def test_a_collective_of_a_gigabyte(chip, name, ranks, expected):
    sizes = (10**9,) * (len(ranks) if name == "all_to_all" else 1)
    costs = dataclasses.replace(IDEAL, chip=CHIPS[chip])
    seconds = costs.of_collective(Collective(SIDE, name, "", tuple(ranks), sizes), rank=0)
    assert seconds == pytest.approx(expected, rel=2e-3)
