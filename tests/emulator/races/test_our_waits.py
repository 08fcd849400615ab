"""Every wait of ours is needed: without any one of them, the detector finds a race."""

import functools
import re
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import megatron_npu
from megatron_npu.ops import main_grad
from tests.core.transformer.moe.layers import DISPATCHERS, GROUPED, sparse
from tests.emulator.races.watching import found
from tests.harness import workload
from tests.harness.job import Job
from tests.skips import needs_emulator

pytestmark = [pytest.mark.npu, needs_emulator]
ONE_PASS = {"steps": 1, "layers": 1, "global_batch": 4}
OVERLAPPED = GROUPED | {"expert_model_parallel_size": 2, "moe_permutation_async_comm": True}
MOE = [
    sparse(4).but(**ONE_PASS, dtype="bfloat16", config=OVERLAPPED | DISPATCHERS[name])
    for name in ("allgather", "alltoall")
]
# For each file, the jobs that between them pass all of its waits.
JOBS = {
    "core/transformer/moe/token_dispatcher.py": MOE,
    "layers/gathers.py": MOE[:1],
    "ops/context_parallel/ring.py": [Job(**ONE_PASS, cp=2, config={"cp_comm_type": "p2p"})],
    "ops/context_parallel/ulysses.py": [Job(**ONE_PASS, cp=2, config={"cp_comm_type": "a2a"})],
}


def lines_of(name):
    return (Path(megatron_npu.__file__).parent / name).read_text().splitlines()


WAITS = [
    (name, number)
    for name in JOBS
    for number, line in enumerate(lines_of(name), 1)
    if re.search(r"(?<!self)\.wait\(\)", line)  # `self.wait()` only turns an overlap off
]


def train_without(name, number):
    """The collective still finishes, so that the run goes on. Only its stream learns nothing."""
    from megatron_npu.emulator import runtime

    def unless_from_that_line(wait, work, *args):
        frames = traceback.walk_stack(sys._getframe())
        if any(frame.f_code.co_filename.endswith(name) and n == number for frame, n in frames):
            runtime.forget_errors()
            return True
        return wait(work, *args)

    def skipping(owner, method):
        skips = functools.partial(unless_from_that_line, getattr(owner, method))
        return mock.patch.object(owner, method, lambda *args: skips(*args))

    with skipping(dist.Work, "wait"), skipping(torch.cuda.Event, "synchronize"):
        for job in JOBS[name]:
            workload.train(job)


@pytest.mark.parametrize("name", JOBS)
def test_with_all_of_its_waits_a_file_is_clean(watched, name):
    assert any(file == name for file, _ in WAITS)
    assert found(watched(2), train_without, name, 0) == []


@pytest.mark.parametrize(("name", "number"), WAITS)
def test_without_one_wait_there_is_a_race(watched, name, number):
    findings = found(watched(2), train_without, name, number)
    is_the_hosts = "_counts.wait()" in lines_of(name)[number - 1]  # which waits for a copy
    other = "on the host" if is_the_hosts else "HCCL's stream"
    assert any(other in finding for finding in findings), findings


def reduce_gradients(waits_for_main_grad):
    """Megatron 0.16 to 0.19 build DDP on a side stream, and its hooks then run on that stream."""
    fusion = {"gradient_accumulation_fusion": True}
    job = Job(**ONE_PASS, ddp={"overlap_grad_reduce": True, "bucket_size": 1}, config=fusion)
    wait = main_grad.wait_for_writes if waits_for_main_grad else lambda weight: None
    with workload.layout(job), mock.patch.object(main_grad, "wait_for_writes", wait):
        with torch.cuda.stream(torch.cuda.Stream()):
            trainer = workload.Trainer(job)
        torch.cuda.synchronize()
        for step in range(2):  # newer releases overlap from the second on
            trainer.step(step)


def test_the_reduction_of_gradients_waits_for_what_backward_adds_to_main_grad(watched):
    assert found(watched(2), reduce_gradients, True) == []
    findings = found(watched(2), reduce_gradients, False)
    assert any("write by addmm_" in finding for finding in findings), findings


def dump_after_an_update(folder, waits_for_the_update):
    from megatron_npu.features.availability import rescue

    class Replica:
        lock, previous, finished = mock.Mock(), None, torch.cuda.Event()
        current = rescue.State({"iteration": 1}, [torch.ones(4, device="cuda")], [])

    Replica.finished.record()
    has_happened = rescue._has_happened if waits_for_the_update else lambda event: True
    with mock.patch.multiple(rescue, _has_happened=has_happened, _layout=dict):
        rescue.Dump(Replica, folder)()
    assert list(folder.rglob("*"))


def test_a_rescue_dump_waits_for_the_update(watched, tmp_path):
    assert found(watched(2), dump_after_an_update, tmp_path, True) == []
    findings = found(watched(2), dump_after_an_update, tmp_path, False)
    assert any("rescue.py" in finding for finding in findings)
