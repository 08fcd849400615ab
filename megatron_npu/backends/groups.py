"""The default process group of a command: torchrun's ranks, or this process alone."""

import os
import socket

import torch
import torch.distributed as dist


def init_process_group() -> None:
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        dist.init_process_group("nccl")
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # the loopback
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
