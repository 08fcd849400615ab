"""Fill the shards that a rank holds straight from a Hugging Face folder, and read nothing else."""

import functools
import re
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace
from megatron.core.dist_checkpointing.mapping import (
    ShardedTensor,
    ShardedTensorFactory,
    apply_factories,
    apply_factory_merges,
)
from torch import Tensor

from megatron_npu.checkpoints.formats.stored import EMBEDDING, OUTPUT, Index, other_spellings
from megatron_npu.checkpoints.huggingface.links import Link
from megatron_npu.checkpoints.huggingface.reader import HuggingFaceReader
from megatron_npu.errors import CheckpointError

_STACKED_LAYERS = re.compile(r"decoder\.layers\.(?!\d)")
Place = tuple[str, Index]


def load_shards(shards: dict[str, Any], reader: HuggingFaceReader) -> dict[str, Any]:
    """Return the state dict for a module's sharded one. Its tensors are filled in place."""
    factories = {name: x for name, x in shards.items() if isinstance(x, ShardedTensorFactory)}
    state = {name: x for name, x in shards.items() if isinstance(x, ShardedTensor)} | factories
    apply_factories(state)
    links = {_place(link.ours, link.index): link for link in reader.links}
    filled = dict_list_map_outplace(functools.partial(_fill, reader, links), state)
    apply_factory_merges(filled, factories)
    return filled


def _place(key: str, index: Index) -> Place:
    """Name a tensor in the same way whether or not its layers are stacked under one key."""
    if stacked := _STACKED_LAYERS.match(key):
        return f"{stacked[0]}{index[0]}.{key[stacked.end() :]}", index[1:]
    return key, index


@torch.no_grad()
def _fill(reader: HuggingFaceReader, links: dict[Place, Link], shard: ShardedTensor) -> Tensor:
    depth = shard.prepend_axis_num
    key, index = _place(shard.key, tuple(shard.global_offset[:depth]))
    found = [links[each, index] for each in (key, *other_spellings(key)) if (each, index) in links]
    shape = tuple(shard.global_shape[depth:])
    if found and key in (EMBEDDING, OUTPUT):  # Megatron pads the vocabulary
        shape = min(shape[0], found[0].shape[0]), *shape[1:]
    if not found or shape != found[0].shape:
        has = f"the shape {list(found[0].shape)} for it" if found else "no such tensor"
        raise CheckpointError(
            f"This run's model has {key} of the shape {list(shape)}, and {reader.folder} has "
            f"{has}. Pass --use-checkpoint-args, or the flags that match."
        )
    spans = zip(shard.global_offset[depth:], shard.data.shape, strict=True)
    region = [slice(start, start + size) for start, size in spans]
    part = reader.read_link(found[0], *region[:2])  # no further axis is ever split
    data = shard.data.detach()
    data[: len(part)].copy_(part)
    data[len(part) :].zero_()
    return data
