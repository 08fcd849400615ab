"""Choose one rank of each node to build the datasets' indices, for `no_shared_storage`.

Megatron has rank 0 build the indices and the others load them, which needs storage that all nodes
share. Without that, its dataset modules are given a `torch` whose `get_rank` returns 0 on the
builder of each node.
"""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from megatron_npu.patching import ModuleOverlay
from megatron_npu.settings import options

# Whether this rank is its node's builder, or None while no datasets are being built node by node.
# It is a global and not a ContextVar, because Megatron's building threads read it too.
_builds_for_node: bool | None = None


def is_builder() -> bool:
    """Whether this rank writes the indices that the others then read."""
    return not dist.is_initialized() or _rank_for_building() == 0


def _rank_for_building(*args: Any, **kwargs: Any) -> int:
    if _builds_for_node is None:
        return dist.get_rank(*args, **kwargs)
    return 0 if _builds_for_node else 1


# What Megatron's dataset modules get in the place of `torch`.
TORCH = ModuleOverlay(torch, distributed=ModuleOverlay(dist, get_rank=_rank_for_building))


@contextmanager
def one_builder_per_node(is_built_on_rank: Callable[[], bool]) -> Iterator[None]:
    """Inside the block, let the first rank of each node that needs the data build its indices.

    Under `no_shared_storage` this is a collective of all ranks. Otherwise it does nothing.
    """
    global _builds_for_node
    is_local = options.value(options.parsed_arguments(), "no_shared_storage")
    if _builds_for_node is not None or not (is_local and dist.is_initialized()):
        yield
        return
    node = socket.gethostname(), os.environ.get("GROUP_RANK")
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, (node, bool(is_built_on_rank())))
    candidates = [rank for rank, answer in enumerate(ranks) if answer == (node, True)]
    _builds_for_node = bool(candidates) and candidates[0] == dist.get_rank()
    try:
        yield
    finally:
        _builds_for_node = None
