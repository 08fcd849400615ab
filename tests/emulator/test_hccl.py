"""The stand-in for HCCL gives the right values under torch_npu's own process group."""

import pytest
import torch
import torch.distributed as dist

from tests.harness.launch import torchrun
from tests.skips import needs_emulator
from tests.support import command_line, write_files

pytestmark = [pytest.mark.npu, needs_emulator, pytest.mark.newest]


def run_collectives():
    rank, size = dist.get_rank(), dist.get_world_size()
    assert type(dist.group.WORLD._get_backend(torch.device("npu"))).__name__ == "ProcessGroupHCCL"
    for length in (5, 2**18 + 1):  # a large all-reduce is cut into uneven shares
        everyones = torch.arange(size * length).view(size, length) % 7 + 1.0
        for op, expected in (
            (dist.ReduceOp.SUM, everyones.sum(0)),
            (dist.ReduceOp.AVG, everyones.sum(0) / size),
            (dist.ReduceOp.MAX, everyones.amax(0)),
            (dist.ReduceOp.MIN, everyones.amin(0)),
            (dist.ReduceOp.PRODUCT, everyones.prod(0)),
        ):
            dist.all_reduce(x := everyones[rank].npu(), op)
            assert torch.equal(x.cpu(), expected)

    for dtype in (torch.bfloat16, torch.int64, torch.bool):  # whose rows torch_npu pads
        rows = (torch.arange(size * 3).view(size, 3) % 4).to(dtype)
        dist.all_gather(gathered := list(torch.empty_like(rows).npu()), rows[rank].npu())
        assert torch.equal(torch.stack(gathered).cpu(), rows)

    own, last = torch.tensor([rank + 1]).npu(), size - 1
    dist.scatter(own, [own * n for n in range(size)] if rank == last else None, last)
    assert own.item() == size * rank
    dist.reduce(own, last)
    assert own.item() == (size * sum(range(size)) if rank == last else size * rank)
    received = torch.empty(size * rank).npu()  # each rank gets as many elements as its number
    sent = torch.full((sum(range(size)),), float(rank)).npu()
    dist.all_to_all_single(received, sent, [rank] * size, list(range(size)))
    assert received.tolist() == [peer for peer in range(size) for _ in range(rank)]


@pytest.mark.parametrize("size", [2, 4])
def test_the_collectives_give_the_right_values(ranks, size):
    ranks(size).call(run_collectives)


def post_a_receive_before_its_sender_can_start():
    x, peer = torch.full((2,), float(dist.get_rank())).npu(), 1 - dist.get_rank()
    dist.send(x, 1) if peer else dist.recv(x.clone(), 0)  # which connects the two
    if dist.get_rank() == 0:
        work = dist.irecv(x, 1)
        assert not work.is_completed()
        dist.all_reduce(x.clone())
        work.wait()
    else:
        dist.all_reduce(x.clone())
        dist.send(x, 0)
    return x.tolist()


def test_the_host_goes_on_while_a_receive_waits(ranks):
    assert ranks(2).call(post_a_receive_before_its_sender_can_start) == [1, 1]


BATCH = """\
import os, torch, torch.distributed as dist
torch.npu.set_device(rank := int(os.environ["RANK"]))
dist.init_process_group("hccl")
for count in (1, 2):
    sent, received = torch.full((count, 2), rank).npu(), torch.empty(count, 2).long().npu()
    batch = [dist.P2POp(dist.isend, row, 1 - rank) for row in sent]
    batch += [dist.P2POp(dist.irecv, row, 1 - rank) for row in received]
    try:
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        print(f"batch of {count}: {(received == 1 - rank).all().item()}")
    except RuntimeError as error:
        print(f"batch of {count}: {'one send to a rank' in str(error) and 'refused'}")
"""


@pytest.mark.parametrize(("cann", "of_two"), [("8", "refused"), ("9", "True")])
@pytest.mark.variations("8-refused", "9-True")
def test_only_cann_9_batches_two_sends_to_one_rank(tmp_path, cann, of_two):
    script = write_files(tmp_path, {"batch.py": BATCH}) / "batch.py"
    result = command_line("emulate", "--cann", cann, "--report", "--", *torchrun(2), script)
    assert result.stdout.count("batch of 1: True") == 2
    assert result.stdout.count(f"batch of 2: {of_two}") == 2
    assert "HCCL communicators: 1, with 400 MB" in result.stderr
    assert f"ranks [0, 1]  first used at {script}:9" in result.stderr
