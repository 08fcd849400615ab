"""Load a checkpoint whose layers or expert layout Megatron gives other keys than ours."""

import copy
import re
from collections.abc import Callable, Iterable
from typing import Any

from megatron.core.dist_checkpointing import serialization
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject

from megatron_npu.checkpoints.formats.torch_dist import MLP_NORM_KEYS
from megatron_npu.errors import CheckpointError
from megatron_npu.patching import Patcher

# Experts that are spread over ranks have an optimizer of their own, and both get a prefix.
_CHAINS = ("", "chained_0.", "chained_1.")
_STATE_BY_POSITION = re.compile(r"(chained_\d+\.)?optimizer\.distributed\.dp_group_idx_\d+")
_STATE_BY_NAME = re.compile(r"(chained_\d+\.)?optimizer\.state\.")


def _is_empty_extra_state(entry: Any) -> bool:
    is_object = isinstance(entry, ShardedObject)
    return is_object and entry.key.endswith("_extra_state") and entry.data is None


def _other_keys(entry: Any) -> list[str]:
    """The keys under which another kind of layer, or another expert layout, saves the same."""
    keys = [key := getattr(entry, "key", "")]
    keys += [key.replace(a, b) for a, b in (MLP_NORM_KEYS, MLP_NORM_KEYS[::-1]) if a in key]
    if found := _STATE_BY_NAME.match(key):
        names = [spelling[found.end() :] for spelling in keys]
        keys = [f"{chain}optimizer.state.{name}" for chain in _CHAINS for name in names]
    return [other for other in keys if other != key]


def _refuse_other_layout(wanted: Any, saved: set[str]) -> None:
    def buffers(keys: Iterable[str]) -> set[str]:
        return {found[0] for key in keys if (found := _STATE_BY_POSITION.match(key))}

    ours, theirs = buffers(getattr(e, "key", "") for e in nested_values(wanted)), buffers(saved)
    if theirs and ours - theirs:
        raise CheckpointError(
            "This checkpoint holds the optimizer's state by position, for another parallel layout. "
            "Pass --no-load-optim, or resume in that layout and save by name, as "
            "--dist-ckpt-optim-fully-reshardable does."
        )


def _as_saved(entry: Any, saved: set[str]) -> Any:
    if _is_empty_extra_state(entry):
        return entry if entry.key in saved else LocalNonpersistentObject(None)
    if (others := [key for key in _other_keys(entry) if key in saved]) and entry.key not in saved:
        entry = copy.copy(entry)
        entry.key = others[0]
    return entry


def load(
    original: Callable[..., Any],
    sharded_state_dict: Any,
    checkpoint_dir: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if any(_is_empty_extra_state(e) or _other_keys(e) for e in nested_values(sharded_state_dict)):
        saved = {e.key for e in serialization.load_sharded_metadata(checkpoint_dir).values()}
        _refuse_other_layout(sharded_state_dict, saved)
        sharded_state_dict = dict_list_map_outplace(
            lambda entry: _as_saved(entry, saved), sharded_state_dict
        )
    return original(sharded_state_dict, checkpoint_dir, *args, **kwargs)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.dist_checkpointing.serialization.load",
        load,
        why="Other layers and expert layouts load a checkpoint, though some keys differ",
    )
