"""Real faults in real processes under torchrun, against the unbroken run's losses, bit for bit."""

import pytest

from megatron_npu.emulator.environment import MEMORY_ERROR_VARIABLE
from tests.features.availability.faults import (
    HA,
    assert_no_step_is_lost,
    seeded_faults,
    suffer,
    unbroken,
)
from tests.skips import needs_emulator, needs_training

pytestmark = needs_training
COPY = f"{HA} --enable-optimizer-state-local-copy"


@pytest.mark.host
@pytest.mark.parametrize(
    ("layout", "count", "seed"),
    [
        ("dp", 4, 0),
        *(pytest.param(name, 4, 1, marks=pytest.mark.exhaustive) for name in ("tp", "pp", "ep")),
    ],
)
def test_a_killed_rank_costs_at_most_the_step_in_flight(tmp_path, layout, count, seed):
    outcome = assert_no_step_is_lost(layout, seeded_faults(layout, count, seed), tmp_path)
    assert not list((outcome.folder / "rescue").iterdir())


@pytest.mark.exhaustive
def test_under_plain_torchrun_with_loader_workers(tmp_path):
    fault = {"where": "backward", "step": 2, "ranks": [0]}
    assert_no_step_is_lost("dp", [fault], tmp_path, f"{HA} --num-workers 1", forks=False)


@pytest.mark.host
@pytest.mark.exhaustive
def test_a_rank_that_hangs(tmp_path):
    fault = {"where": "backward", "step": 2, "ranks": [1], "how": "hang"}
    assert_no_step_is_lost("dp", [fault], tmp_path, f"{HA} --distributed-timeout-minutes 1")


@pytest.mark.host
@pytest.mark.exhaustive
def test_a_slow_disk_and_timers_with_barriers(tmp_path):
    fault = {"where": "optimizer", "step": 2, "ranks": [0], "during_dump": "slow"}
    assert_no_step_is_lost("dp", [fault], tmp_path, f"{HA} --timing-log-level 1")


@pytest.mark.host
def test_without_a_whole_state_the_regular_checkpoint_is_loaded(tmp_path):
    fault = {"where": "forward", "step": 5, "ranks": [0]}
    faults = [
        fault | {"ranks": [0, 1]},
        fault | {"during_dump": "disk"},
        fault | {"during_dump": "kill"},
    ]
    outcome = suffer("dp", faults, 14, tmp_path)
    assert outcome.first_steps == [1, 4, 4, 4]
    assert set(outcome.results) == set(unbroken("dp", 14))
    assert outcome.output.count("Resuming the last regular checkpoint, at iteration 3") == 3
    assert "could not write its state: [Errno 28] No space left on device" in outcome.output


@needs_emulator
@pytest.mark.parametrize(
    ("layout", "where", "flags", "attempts"),
    [
        ("dp", "backward", HA, 1),
        ("dp", "optimizer", COPY, 1),
        pytest.param("dp", "optimizer", HA, 2, marks=pytest.mark.exhaustive),
        *(
            pytest.param(name, "backward", HA, 1, marks=pytest.mark.exhaustive)
            for name in ("tp", "pp", "ep")
        ),
        pytest.param("dp4", "optimizer", COPY, 1, marks=pytest.mark.exhaustive),
    ],
)
def test_a_memory_error_is_repaired_in_place(tmp_path, layout, where, flags, attempts):
    fault = {"where": where, "step": 2, "ranks": [0], "how": "memory"}
    outcome = suffer(layout, [fault], 4, tmp_path, flags)
    assert len(outcome.first_steps) == attempts
    assert set(outcome.results) <= set(unbroken(layout, 4))
    assert [step for step, *_ in outcome.results][-2:] == [3, 4]
    assert ("has its state back from rank" in outcome.output) == (attempts == 1)


@needs_emulator
@pytest.mark.exhaustive
def test_a_memory_error_outside_pytorchs_memory_restarts_the_job(tmp_path):
    fault = {"where": "backward", "step": 2, "ranks": [0], "how": "memory of CANN"}
    outcome = suffer("dp", [fault], 4, tmp_path)
    assert len(outcome.first_steps) == 2
    assert set(outcome.results) == set(unbroken("dp", 4))
    assert "a memory error outside PyTorch's memory" in outcome.output


@needs_emulator
def test_the_emulator_injects_one_at_a_collective(tmp_path):
    """Which collective that is depends on the release. One outside a step costs a restart."""
    never = {"where": "forward", "step": 99, "ranks": [0]}  # but it allows that restart
    outputs = ""
    for collective in (60, 63):
        (folder := tmp_path / str(collective)).mkdir()
        error = {MEMORY_ERROR_VARIABLE: f"1:{collective}"}
        outcome = suffer("dp", [never], 8, folder, f"{COPY} --save-interval 99", **error)
        assert set(outcome.results) == set(unbroken("dp", 8))
        outputs += outcome.output
    assert "rank 1 had a memory error" in outputs


@pytest.mark.host
@pytest.mark.parametrize("layout", ["dp", "ep"])
@pytest.mark.variations("ep")
def test_the_replicas_train_as_a_plain_run(tmp_path, layout):
    (tmp_path / "plain").mkdir()
    plain = suffer(layout, [], 2, tmp_path / "plain", "--use-distributed-optimizer").results
    replicated = suffer(layout, [], 2, tmp_path).results
    assert replicated == [pytest.approx(step, rel=2e-3) for step in plain]
