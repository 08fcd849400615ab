"""Load checkpoints whether or not the layers that saved them kept an `_extra_state`."""

from collections.abc import Callable
from typing import Any

from megatron.core.dist_checkpointing import serialization
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject

from megatron_npu.patching import Patcher


def _is_empty_extra_state(entry: Any) -> bool:
    is_object = isinstance(entry, ShardedObject)
    return is_object and entry.key.endswith("_extra_state") and entry.data is None


def load(
    original: Callable[..., Any],
    sharded_state_dict: Any,
    checkpoint_dir: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if any(map(_is_empty_extra_state, nested_values(sharded_state_dict))):
        saved = {
            entry.key for entry in serialization.load_sharded_metadata(checkpoint_dir).values()
        }

        def unless_unsaved(entry: Any) -> Any:
            is_unsaved = _is_empty_extra_state(entry) and entry.key not in saved
            return LocalNonpersistentObject(None) if is_unsaved else entry

        sharded_state_dict = dict_list_map_outplace(unless_unsaved, sharded_state_dict)
    return original(sharded_state_dict, checkpoint_dir, *args, **kwargs)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.dist_checkpointing.serialization.load",
        load,
        why="TE-named layers load a checkpoint of local ones, which lacks some empty keys",
    )
