"""The default process group of a command: torchrun's ranks, or this process alone."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist


def init_process_group() -> None:
    """Create the default process group for the rest of the process's life."""
    size = int(os.environ.get("WORLD_SIZE", "1"))
    _join(None, int(os.environ["RANK"]) if size > 1 else 0, size)


@contextmanager
def process_group(
    store: dist.Store | None = None, rank: int = 0, size: int = 1, **settings: Any
) -> Iterator[None]:
    """Create the default process group, and destroy it when the block ends without an error.

    After an error the ranks may be out of step, and destroying the group could hang.
    """
    _join(store, rank, size, **settings)
    yield
    dist.destroy_process_group()


def _join(store: dist.Store | None, rank: int, size: int, **settings: Any) -> None:
    """Without a store, several ranks meet as torchrun's variables say."""
    if size == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # the loopback
        store = dist.HashStore() if store is None else store
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    dist.init_process_group("nccl", store=store, rank=rank, world_size=size, **settings)
