"""Distributed checkpoints: they load from other layers and expert layouts, and name damage."""

from __future__ import annotations

import sys
from collections.abc import Callable
from enum import Enum
from signal import Signals
from typing import TYPE_CHECKING, Any

from megatron_npu.checkpoints import enums
from megatron_npu.checkpoints.failures import explaining_a_full_disk, explaining_damage
from megatron_npu.features.checkpoint_keys import under_saved_keys
from megatron_npu.patching import Patcher

if TYPE_CHECKING:
    from megatron.core.dist_checkpointing.mapping import ShardedStateDict


def load(
    original: Callable[..., Any],
    sharded_state_dict: ShardedStateDict,
    checkpoint_dir: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Load the wanted shards, each from the key that this checkpoint has for it."""
    with explaining_damage(str(checkpoint_dir)):
        wanted = under_saved_keys(sharded_state_dict, checkpoint_dir)
        return original(wanted, checkpoint_dir, *args, **kwargs)


def save(
    original: Callable[..., Any],
    sharded_state_dict: ShardedStateDict,
    checkpoint_dir: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Save the shards, and say so if the disk has no room for them."""
    with explaining_a_full_disk(str(checkpoint_dir)):
        return original(sharded_state_dict, checkpoint_dir, *args, **kwargs)


def pickle_enums_by_value(patcher: Patcher) -> None:
    """As later Pythons do. A checkpoint holds some, and its loaders allow only their classes."""
    if sys.version_info < (3, 11, 5):
        patcher.assign(Signals, "__reduce_ex__", enums.by_value)
    if (3, 11) <= sys.version_info < (3, 11, 5):
        patcher.assign(Enum, "__reduce_ex__", enums.by_value)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.dist_checkpointing.serialization.save",
        save,
        why="PyTorch reports a full disk as an unexpected position",
    )
    patcher.wrap(
        "megatron.core.dist_checkpointing.serialization.load",
        load,
        why="Other layers and expert layouts load a checkpoint, though some keys differ",
    )
    patcher.apply(
        "megatron.core.dist_checkpointing.serialization",
        "add",
        lambda: pickle_enums_by_value(patcher),
        why="Before Python 3.11.5 a checkpoint would hold enums in a form that fails to load",
    )
