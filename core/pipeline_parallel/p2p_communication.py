"""Exchange activations and gradients with the neighbouring pipeline stages."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def batched_p2p_ops(
    *,
    tensor_send_prev: Tensor | None,
    tensor_recv_prev: Tensor | None,
    tensor_send_next: Tensor | None,
    tensor_recv_next: Tensor | None,
    group: ProcessGroup,
    prev_pipeline_rank: int,
    next_pipeline_rank: int,
) -> list[dist.Work]:
    """Start the sends and receives that have a tensor, and return their handles."""
    # Messages between two ranks pair up in order. With two stages both neighbours are one rank,
    # so all that goes forward must come before all that goes back.
    exchanges = (
        (dist.isend, tensor_send_next, next_pipeline_rank),
        (dist.irecv, tensor_recv_prev, prev_pipeline_rank),
        (dist.isend, tensor_send_prev, prev_pipeline_rank),
        (dist.irecv, tensor_recv_next, next_pipeline_rank),
    )
    ops = [
        dist.P2POp(op, tensor, peer, group) for op, tensor, peer in exchanges if tensor is not None
    ]
    return dist.batch_isend_irecv(ops) if ops else []


def p2p_ops(original: Callable[..., Any], **given: Any) -> Any:
    """Send aliases, which keep the memory when the schedule empties an output that is under way."""
    for name in ("tensor_send_prev", "tensor_send_next"):
        if given[name] is not None:
            given[name] = given[name].detach()
    return original(**given)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.pipeline_parallel.p2p_communication._p2p_ops",
        p2p_ops,
        why="Interleaved stages free an output while gloo still sends it",
        releases=Releases(before="0.18"),
    )
    patcher.replace(
        "megatron.core.pipeline_parallel.p2p_communication._batched_p2p_ops",
        batched_p2p_ops,
        why="With two stages, upstream's order swaps an activation and a gradient",
        releases=Releases(before="0.20"),
    )
