"""Load a checkpoint into either kind of layer, where Megatron gives the two different keys."""

import copy
from collections.abc import Callable
from typing import Any

from megatron.core.dist_checkpointing import serialization
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject

from megatron_npu.patching import Patcher

# The norm before a sparse MLP, as TE's layers and as local ones save it.
_NORM_KEYS = ("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")


def _is_empty_extra_state(entry: Any) -> bool:
    is_object = isinstance(entry, ShardedObject)
    return is_object and entry.key.endswith("_extra_state") and entry.data is None


def _other_key(entry: Any) -> str | None:
    key = getattr(entry, "key", "")
    for name, other in (_NORM_KEYS, _NORM_KEYS[::-1]):
        if name in key:
            return key.replace(name, other)
    return None


def _as_saved(entry: Any, saved: set[str]) -> Any:
    if _is_empty_extra_state(entry):
        return entry if entry.key in saved else LocalNonpersistentObject(None)
    if (other := _other_key(entry)) in saved and entry.key not in saved:
        entry = copy.copy(entry)
        entry.key = other
    return entry


def load(
    original: Callable[..., Any],
    sharded_state_dict: Any,
    checkpoint_dir: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if any(_is_empty_extra_state(e) or _other_key(e) for e in nested_values(sharded_state_dict)):
        saved = {e.key for e in serialization.load_sharded_metadata(checkpoint_dir).values()}
        sharded_state_dict = dict_list_map_outplace(
            lambda entry: _as_saved(entry, saved), sharded_state_dict
        )
    return original(sharded_state_dict, checkpoint_dir, *args, **kwargs)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.dist_checkpointing.serialization.load",
        load,
        why="Each kind of layer loads the other's checkpoint, though a few keys differ",
    )
