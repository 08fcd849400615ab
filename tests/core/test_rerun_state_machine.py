"""The checks for NaN are read once, and still stop a run before its weights change."""

import math
from unittest import mock

import pytest
import torch
from megatron.core import rerun_state_machine as rerun
from megatron.core.timers import Timer

from tests.harness import workload
from tests.harness.job import Job
from tests.support import Calls

JOB = Job(layers=1, ddp={"check_for_nan_in_grad": True}, distributed_optimizer=True)


def train_until_stopped(mode, poison):
    """Megatron's loop. From the third step, the last rank has a gradient that is not finite."""
    machine = rerun.RerunStateMachine(mode=rerun.RerunMode(mode))
    with workload.layout(JOB), mock.patch.object(rerun, "_GLOBAL_RERUN_STATE_MACHINE", machine):
        trainer, passes = workload.Trainer(JOB), 0
        weight = trainer.models[0].output_layer.weight
        for step in range(4):
            if step == 2 and torch.distributed.get_rank() == 1:
                weight.register_hook(lambda grad: grad + poison)
            before = weight.detach().clone()
            try:
                while machine.should_run_forward_backward(None):
                    passes += 1
                    trainer.forward_backward(step)
            except RuntimeError as error:
                return step, passes, str(error), torch.equal(weight, before)
            _, should_exit, code = machine.should_checkpoint_and_exit()
            if should_exit:
                return step, passes, code, torch.equal(weight, before)
            trainer.optimizer.step()
    return "never stopped"


@pytest.mark.parametrize(("poison", "word"), [(math.nan, "found NaN"), (math.inf, "found Inf")])
def test_every_rank_stops_and_the_one_that_met_it_says_what(ranks, poison, word):
    other, culprit = ranks(2).call_all(train_until_stopped, "disabled", poison)
    assert (other[:2], other[3]) == (culprit[:2], culprit[3]) == ((2, 3), True)
    assert word in culprit[2]
    assert "the rank that met it" in other[2]


def test_validation_reruns_the_step_and_then_exits(ranks):
    results = ranks(2).call_all(train_until_stopped, "validate_results", math.nan)
    assert results == [(2, 4, rerun.EXIT_CODE_RESUME_TO_DISAMBIGUATE, True)] * 2


@pytest.mark.parametrize("mode", ["disabled", "validate_results"])
def test_any_number_of_checks_is_one_wait_and_others_run_at_once(mode):
    machine, seen = rerun.RerunStateMachine(mode=rerun.RerunMode(mode)), []
    for _ in range(3):
        with Calls() as calls:
            while machine.should_run_forward_backward(None):
                machine.validate_result(7, seen.append, "spike", fatal=False)
                for check in [torch.isnan, torch.isinf] * 5:
                    machine.validate_result(torch.ones(()).cuda(), check, "loss", fatal=True)
        machine.should_checkpoint_and_exit()
    assert calls.counts["aten::_local_scalar_dense"] == 1
    assert seen[-2:] == [7, 7]


def test_one_nan_among_finite_results_stops_the_step():
    machine = rerun.RerunStateMachine(mode=rerun.RerunMode.DISABLED)
    assert machine.should_run_forward_backward(None)
    for i, loss in enumerate((1.0, math.nan, 1.0)):
        machine.validate_result(torch.tensor(loss).cuda(), torch.isnan, f"batch {i}", fatal=True)
    with pytest.raises(RuntimeError, match="batch 1"):
        machine.should_run_forward_backward(None)


def test_a_later_spike_does_not_hide_a_nan():
    machine, exits = rerun.RerunStateMachine(mode=rerun.RerunMode.VALIDATE_RESULTS), []
    for loss in (1.0, math.nan):
        while machine.should_run_forward_backward(None):
            machine.validate_result(torch.tensor(loss).cuda(), torch.isnan, "NaN", fatal=True)
            machine.validate_result(loss, math.isnan, "spike", fatal=False)
        exits.append(machine.should_checkpoint_and_exit()[1])
    assert exits == [False, True]


def test_a_running_timer_is_read_with_one_wait_and_runs_on():
    timer = Timer("interval")
    with mock.patch("time.time", return_value=10) as clock:
        timer.start()
        with mock.patch.object(torch.cuda, "synchronize") as synchronize:
            readings = []
            for clock.return_value, reset in ((12, False), (15, True), (19, True)):
                readings.append(timer.elapsed(reset=reset, barrier=True))
    assert (readings, timer.active_time(), synchronize.call_count) == ([2, 5, 4], 9, 3)
