"""A stage's output arrives whole, although the schedule empties it as soon as its send starts."""

import pytest
import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import p2p_communication, schedules

from tests.harness import workload
from tests.harness.job import Job
from tests.support import DEVICE

SIZE = 2**14


def send_and_empty():
    with workload.layout(Job(pp=2)):
        return exchange()


def exchange():
    tensors = dict.fromkeys(f"tensor_{a}_{b}" for a in ("send", "recv") for b in ("prev", "next"))
    peers = {"group": dist.group.WORLD, "prev_pipeline_rank": 0, "next_pipeline_rank": 1}
    x, others = torch.full((SIZE,), 1.0 - dist.get_rank(), device=DEVICE), []
    if dist.get_rank() == 0:
        requests = p2p_communication._p2p_ops(**tensors | {"tensor_send_next": x}, **peers)
        schedules.deallocate_output_tensor(x, True)
        others = [torch.full((SIZE,), 7.0, device=DEVICE) for _ in range(64)]  # in freed memory
        dist.barrier()
    else:
        dist.barrier()
        requests = p2p_communication._p2p_ops(**tensors | {"tensor_recv_prev": x}, **peers)
    for request in requests.values():
        request.wait()
    del others
    return x.sum().item()


@pytest.mark.oldest
@pytest.mark.host  # the race detector checks HCCL's sends
@pytest.mark.releases(before="0.18", reason="later ones wait for the send")
def test_an_output_that_is_emptied_while_it_is_sent(ranks):
    assert ranks(2).call_all(send_and_empty)[1] == SIZE
