"""Each planted race is found, with both of its lines, and its repaired form is not reported.

In each case, the two accesses that race are marked with a comment.
"""

import inspect
import threading
import time

import pytest
import torch
import torch.distributed as dist

from tests.emulator.races.watching import found
from tests.skips import needs_emulator

pytestmark = [pytest.mark.npu, needs_emulator, pytest.mark.newest]
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def ones(*shape):
    return torch.ones(shape or 64, device="npu")


def after_the_default_stream():
    side = torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    return side


def reuse_freed_memory():
    return [torch.ones(64, device="npu") for _ in range(40)]


@case
def read_before_wait(is_repaired):
    x = ones()
    work = dist.all_reduce(x, async_op=True)  # races
    if is_repaired:
        work.wait()
    x.neg()  # races
    work.wait()


@case
def gathered_output_read_early(is_repaired):
    x, gathered = ones(), ones(128)
    work = dist.all_gather_into_tensor(gathered, x, async_op=True)  # races
    (x if is_repaired else gathered).neg()  # races
    work.wait()


@case
def gathered_list_read_early(is_repaired):
    gathered = [ones(3), ones(3)]
    work = dist.all_gather(gathered, ones(3), async_op=True)  # races
    if is_repaired:
        work.wait()
    gathered[1].neg()  # races
    work.wait()


@case
def send_buffer_overwritten(is_repaired):
    sent, peer = ones(), 1 - dist.get_rank()
    batch = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, ones(), peer)]
    (work,) = dist.batch_isend_irecv(batch)  # races
    if is_repaired:
        work.wait()
    sent.zero_()  # races
    work.wait()


@case
def overlapping_views_of_a_bucket(is_repaired):
    bucket = ones()
    work = dist.all_reduce(bucket[:32], async_op=True)  # races
    bucket[32 if is_repaired else 31 :].add_(1)  # races
    work.wait()


@case
def interleaved_columns(is_repaired):
    matrix = ones(8, 8)
    with torch.npu.stream(after_the_default_stream()):
        matrix[:, :4].add_(1)  # races
    matrix[:, 4 if is_repaired else 3 :].add_(1)  # races


@case
def one_tensor_on_two_groups(is_repaired):
    x, group = ones(), None if is_repaired else dist.new_group()
    work = dist.all_reduce(x, async_op=True)  # races
    dist.all_reduce(x, group=group)  # races
    work.wait()


@case
def wait_on_the_wrong_stream(is_repaired):
    x = ones()
    work = dist.all_reduce(x, async_op=True)  # races
    with torch.npu.stream(torch.npu.current_stream() if is_repaired else torch.npu.Stream()):
        work.wait()
    x.neg()  # races


@case
def no_wait_stream(is_repaired):
    x = ones()
    torch.npu.synchronize()
    x.add_(1)  # races
    with torch.npu.stream(after_the_default_stream() if is_repaired else torch.npu.Stream()):
        x.neg()  # races


@case
def event_recorded_too_early(is_repaired):
    x, side = ones(), torch.npu.Stream()
    event = torch.npu.current_stream().record_event()
    x.add_(1)  # races
    if is_repaired:
        event.record()
    side.wait_event(event)
    with torch.npu.stream(side):
        x.neg()  # races


@case
def reuse_without_record_stream(is_repaired):
    x = ones()
    with torch.npu.stream(side := after_the_default_stream()):
        x.neg()  # races
    if is_repaired:
        x.record_stream(side)
    del x
    reuse_freed_memory()


@case
def resize_to_zero_under_a_copy(is_repaired):
    x, on_host = ones(), torch.empty(64, pin_memory=True)
    with torch.npu.stream(side := after_the_default_stream()):
        on_host.copy_(x, non_blocking=True)  # races
    if is_repaired:
        torch.npu.current_stream().wait_stream(side)
    x.untyped_storage().resize_(0)
    reuse_freed_memory()


@case
def host_reads_a_pinned_copy_early(is_repaired):
    on_host = ones().to("cpu", non_blocking=True)  # races
    if is_repaired:
        torch.npu.current_stream().synchronize()
    on_host.tolist()  # races


@case
def host_rewrites_a_pinned_source(is_repaired):
    on_host = torch.ones(64).pin_memory()
    x = on_host.to("npu", non_blocking=True)  # races
    if is_repaired:
        x[0].item()
    on_host.zero_()  # races


@case
def another_thread_skips_the_event(is_repaired):
    x, device = ones(), torch.npu.current_device()
    torch.npu.synchronize()
    x.add_(1)  # races
    finished = torch.npu.current_stream().record_event()

    def copy_out():
        torch.npu.set_device(device)
        while is_repaired and not finished.query():
            time.sleep(0.01)
        with torch.npu.stream(torch.npu.Stream()):
            x.cpu()  # races

    (thread := threading.Thread(target=copy_out)).start()
    thread.join()


@case
def a_host_sync_that_comes_before_the_kernel(is_repaired):
    x = ones()
    mask, side = x > 0, after_the_default_stream()
    with torch.npu.stream(side):
        x.index_put_((mask,), ones())  # races
    if is_repaired:
        torch.npu.current_stream().wait_stream(side)
    x.neg()  # races
    torch.npu.synchronize()


@case
def work_that_was_never_polled(is_repaired):
    x = ones()
    work = dist.all_reduce(x, async_op=True)  # races
    while is_repaired and not work.is_completed():
        time.sleep(0.01)
    x.neg()  # races


@pytest.mark.parametrize("name", CASES)
def test_it_is_found_and_its_repair_is_not(watched, name):
    assert found(watched(2), CASES[name], True) == []
    findings = found(watched(2), CASES[name], False)
    lines, first = inspect.getsourcelines(CASES[name])
    places = [f"{__file__}:{first + n}," for n, line in enumerate(lines) if "# races" in line]
    for rank in (0, 1):
        own = [finding for finding in findings if f"on rank {rank}" in finding]
        assert any(all(place in finding for place in places) for finding in own), findings
    assert all(("was freed at" in finding) == (len(places) == 1) for finding in findings)
