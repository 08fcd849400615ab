"""Load a torch_dist checkpoint that other layers or another expert layout saved.

Megatron gives some of the same tensors other keys under the other `--transformer-impl`, and with or
without expert parallelism. So we ask the checkpoint for each under the key that it has.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from megatron.core.dist_checkpointing import serialization
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject

from megatron_npu.checkpoints.formats.stored import other_spellings
from megatron_npu.errors import CheckpointError

if TYPE_CHECKING:
    from megatron.core.dist_checkpointing.mapping import ShardedStateDict


# Experts that are spread over ranks have an optimizer of their own, and both get a prefix.
_CHAINS = ("", "chained_0.", "chained_1.")
_STATE_BY_POSITION = re.compile(r"(chained_\d+\.)?optimizer\.distributed\.dp_group_idx_\d+")
_STATE_BY_NAME = re.compile(r"(chained_\d+\.)?optimizer\.state\.")


def _is_empty_extra_state(entry: Any) -> bool:
    is_object = isinstance(entry, ShardedObject)
    return is_object and entry.key.endswith("_extra_state") and entry.data is None


def _other_keys(entry: Any) -> list[str]:
    """Return the keys under which other layers, or another expert layout, save the same entry."""
    key = getattr(entry, "key", "")
    keys = [key, *other_spellings(key)]
    if found := _STATE_BY_NAME.match(key):
        names = [spelling[found.end() :] for spelling in keys]
        keys = [f"{chain}optimizer.state.{name}" for chain in _CHAINS for name in names]
    return [other for other in keys if other != key]


def _refuse_other_layout(wanted: ShardedStateDict, saved: set[str]) -> None:
    """Refuse optimizer state that is saved by position and lacks one of our buffers."""

    def buffers(keys: Iterable[str]) -> set[str]:
        return {found[0] for key in keys if (found := _STATE_BY_POSITION.match(key))}

    ours = buffers(getattr(entry, "key", "") for entry in nested_values(wanted))
    theirs = buffers(saved)
    if theirs and ours - theirs:
        raise CheckpointError(
            "This checkpoint holds the optimizer's state by position, for another parallel layout. "
            "Pass --no-load-optim, or resume in that layout and save by name, as "
            "--dist-ckpt-optim-fully-reshardable does."
        )


def _as_saved(entry: Any, saved: set[str]) -> Any:
    """Return an entry under its saved key. An empty extra state need not have been saved at all."""
    if _is_empty_extra_state(entry):
        return entry if entry.key in saved else LocalNonpersistentObject(None)
    others = [key for key in _other_keys(entry) if key in saved]
    if others and entry.key not in saved:
        entry = copy.copy(entry)
        entry.key = others[0]
    return entry


def under_saved_keys(wanted: ShardedStateDict, folder: str) -> ShardedStateDict:
    """Return `wanted`, with each entry under the key that the checkpoint in `folder` has for it."""
    if not any(
        _is_empty_extra_state(entry) or _other_keys(entry) for entry in nested_values(wanted)
    ):
        return wanted
    saved = {entry.key for entry in serialization.load_sharded_metadata(folder).values()}
    _refuse_other_layout(wanted, saved)
    return dict_list_map_outplace(lambda entry: _as_saved(entry, saved), wanted)
