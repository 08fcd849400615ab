"""Make an option's value out of a flag's text, or out of what code passes."""

import contextlib
import functools
import json
import math
import os
from collections.abc import Mapping
from typing import Any

from megatron_npu.ops.registry import OPERATOR_OF_KERNEL, OPERATORS
from megatron_npu.settings.options.sections import checked_section, one_of, switch


def _text(value: object) -> str:
    """Never of a container, which a file's aliases can make vast."""
    return "?" if isinstance(value, list | tuple | Mapping) else str(value)


def _entries(value: object) -> list[str]:
    entries = value if isinstance(value, list | tuple) else _text(value).split(",")
    return [_text(entry).strip() for entry in entries]


def layer_counts(value: object) -> list[int]:
    entries = _entries(value)
    if not all(entry.isdecimal() and int(entry) > 0 for entry in entries):
        raise ValueError("positive whole numbers, as a list or separated by commas")
    return [int(entry) for entry in entries]


def operator_names(value: object) -> list[str]:
    """Parse names of fused operators. A kernel's name, as in torch_npu's errors, works too."""
    names = [OPERATOR_OF_KERNEL.get(entry, entry) for entry in _entries(value) if entry]
    if not set(names) <= OPERATORS.keys():
        raise ValueError(f"names among {', '.join(OPERATORS)}, as a list or separated by commas")
    return names


def _float(value: object) -> float:
    """NaN, which is in no range, for what is no number."""
    try:
        return float(_text(value))
    except ValueError:
        return math.nan


def positive_number(value: object) -> float:
    if not 0 < (number := _float(value)) < math.inf:
        raise ValueError("a positive number")
    return number


def whole_number(value: object) -> int:
    if not _text(value).isdecimal():
        raise ValueError("a whole number, 0 or more")
    return int(str(value))


# MindSpeed's names for Megatron's cp_comm_type.
CONTEXT_PARALLEL_ALGOS = {
    "ulysses_cp_algo": "a2a",
    "megatron_cp_algo": "p2p",
    "kvallgather_cp_algo": "all_gather",
    "hybrid_cp_algo": "a2a+p2p",
}


def whole_number_or_off(value: object) -> int | None:
    """MindSpeed turns such a setting off with -1."""
    return None if str(value) in ("-1", "0") else positive_whole_number(value)


def context_parallel_algo(value: object) -> str:
    if _text(value) not in CONTEXT_PARALLEL_ALGOS:
        raise ValueError(f"one of {', '.join(CONTEXT_PARALLEL_ALGOS)}")
    return str(value)


def _path(what: str, value: object) -> str:
    if not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise ValueError(what)
    return os.fspath(value)


file_path = functools.partial(_path, "the path of a file")
folder_path = functools.partial(_path, "the path of a folder")
name_or_path = functools.partial(_path, "a folder, or a name on the Hugging Face Hub")


def pairs_of_words(value: object) -> list[str]:
    if not isinstance(value, list | tuple) or len(value) % 2:
        raise ValueError("keys and values in turn, such as add_bos_token true")
    return [_text(word) for word in value]


def positive_whole_number(value: object) -> int:
    if not (_text(value).isdecimal() and int(str(value))):
        raise ValueError("a whole number, 1 or more")
    return int(str(value))


def module_names(value: object) -> list[str]:
    words = value if isinstance(value, list | tuple) else [value]
    return [name for word in words for name in _entries(word) if name]


def _decay(value: object) -> float:
    if not (decay := _float(value)) < 1:
        raise ValueError("a number below 1")
    return decay


def clipping_decay(value: object) -> float | None:
    """None, and a decay of 0 or less, mean Megatron's own clipping."""
    if value is False or value == {}:
        return None
    if value is True or isinstance(value, Mapping):
        keys = {"clip_grad_ema_decay": _decay}
        given = checked_section({} if value is True else value, keys, "adaptive_clip_grad_norm")
        value = given.get("clip_grad_ema_decay", 0.99)
    return decay if (decay := _decay(value)) > 0 else None


# The first choice is the default.
FSDP1_CHOICES: dict[str, tuple[Any, ...]] = {
    "sharding_strategy": ("fsdp", "sdp", "no", "hybrid", "hybrid_zero2"),
    "param_dtype": ("bf16", "fp16", "fp32", "tf32"),
    "reduce_dtype": ("fp32", "bf16", "fp16", "tf32"),
    "backward_prefetch": ("backward_pre", "backward_post"),
}


def fsdp1_settings(value: object) -> dict[str, Any] | None:
    if isinstance(value, str):  # a flag's key=value,key=value
        pairs = (entry.partition("=") for entry in _entries(value))
        value = {key: {"true": True, "false": False}.get(word, word) for key, _, word in pairs}
    if value is False or value == {}:
        return None
    given = {} if value is True else value
    if isinstance(given, Mapping) and given.get("sharding_strategy") is False:
        given = {**given, "sharding_strategy": "no"}  # which YAML reads as false
    keys = {key: one_of(*choices) for key, choices in FSDP1_CHOICES.items()}
    defaults = {key: choices[0] for key, choices in FSDP1_CHOICES.items()}
    checked = checked_section(given, keys | {"forward_prefetch": switch}, "use_fsdp1")
    return defaults | {"forward_prefetch": False} | checked


LAYOUT_KEYS = ("tp", "cp", "pp")


def module_layouts(value: object) -> dict[str, dict[str, int]]:
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, Mapping):
        raise ValueError('a mapping such as {"image_encoder": {"tp": 1, "cp": 2}}')
    keys = dict.fromkeys(LAYOUT_KEYS, positive_whole_number)
    return {name: checked_section(sizes, keys, str(name)) for name, sizes in value.items()}


def true_false_or_none(value: object) -> bool | None:
    words = {"true": True, "false": False, "none": None}
    if _text(value).lower() not in words:
        raise ValueError("true, false or none")
    return words[_text(value).lower()]


# The parts of a conversation's record, by MindSpeed's names, and the other names that they have.
_PARTS = ("messages", "prompt", "query", "response", "history", "system", "tools")
_SYNONYMS = {"conversations": "messages", "instruction": "prompt", "input": "query"}
_SYNONYMS |= {"output": "response", "completion": "response"}
_TAGS = ("role", "content", "user", "assistant", "system", "observation", "function")


def record_keys(value: Any) -> dict[str, Any]:
    """Parse the names that a user's records have for each part, and under `tags` in a message."""
    with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):
        given = dict(json.loads(value) if isinstance(value, str) else value)
        tags = {tag: name for tag, name in (given.pop("tags", None) or {}).items() if name}
        keys = {_SYNONYMS.get(part, part): key for part, key in given.items() if key}
        is_known = keys.keys() <= {*_PARTS} and tags.keys() <= {f"{tag}_tag" for tag in _TAGS}
        if is_known and all(isinstance(name, str) for name in (*keys.values(), *tags.values())):
            return keys | {"tags": tags}
    raise ValueError(
        f"a JSON object that names the fields for {', '.join(_PARTS)}, and under tags those for "
        f"{', '.join(f'{tag}_tag' for tag in _TAGS)}"
    )
