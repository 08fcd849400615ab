"""Without shared storage, one rank of each node builds the datasets' indices."""

import functools
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from megatron_npu.patching import ModuleOverlay, Patcher
from megatron_npu.settings import options

_ASKING_FOR_RANK_0 = (
    "blended_megatron_dataset_builder",
    "blended_dataset",
    "gpt_dataset",
    "masked_dataset",
)
# While datasets are being built, whether this rank is its node's builder. Threads read it too.
_elected: list[bool] = []


def is_builder() -> bool:
    return not dist.is_initialized() or _rank_for_building() == 0


def _rank_for_building(*args: Any, **kwargs: Any) -> int:
    """Megatron has rank 0 build and the others load, so each builder is told that it is rank 0."""
    return int(not _elected[0]) if _elected else dist.get_rank(*args, **kwargs)


@contextmanager
def _one_builder_per_node(is_built_on_rank: Callable[[], bool]) -> Iterator[None]:
    is_local = options.value(options.parsed_arguments(), "no_shared_storage")
    if _elected or not (is_local and dist.is_initialized()):
        yield
        return
    node = socket.gethostname(), os.environ.get("GROUP_RANK")
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, (node, bool(is_built_on_rank())))
    _elected.append((node, True) in ranks and ranks.index((node, True)) == dist.get_rank())
    try:
        yield
    finally:
        _elected.clear()


def build(original: Callable[[Any], Any], self: Any) -> Any:
    with _one_builder_per_node(self.is_built_on_rank):
        return original(self)


def build_generic_dataset(
    original: Callable[..., Any],
    cls: Any,
    is_built_on_rank: Callable[[], bool],
    synchronize_ranks: bool,
    *args: Any,
) -> Any:
    construct = functools.partial(original, cls, is_built_on_rank, synchronize_ranks, *args)
    if not synchronize_ranks:  # the other ranks may not be here
        return construct()
    with _one_builder_per_node(is_built_on_rank):
        return construct()


def patch(patcher: Patcher) -> None:
    why = "--no-shared-storage builds the indices once per node"
    builder = (
        "megatron.core.datasets.blended_megatron_dataset_builder.BlendedMegatronDatasetBuilder"
    )
    patcher.wrap(f"{builder}.build", build, why=why)
    patcher.wrap(f"{builder}.build_generic_dataset", build_generic_dataset, why=why)
    told = ModuleOverlay(torch, distributed=ModuleOverlay(dist, get_rank=_rank_for_building))
    for module in _ASKING_FOR_RANK_0:
        patcher.replace(f"megatron.core.datasets.{module}.torch", told, why=why)
