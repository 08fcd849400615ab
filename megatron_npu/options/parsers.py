"""Make an option's value out of a flag's text, or out of what code passes."""

import math
import os

from megatron_npu.ops.usage import KERNELS, OPERATOR_OF


def _entries(value: object) -> list[str]:
    entries = value if isinstance(value, list | tuple) else str(value).split(",")
    return [str(entry).strip() for entry in entries]


def layer_counts(value: object) -> list[int]:
    entries = _entries(value)
    if not all(entry.isdecimal() and int(entry) > 0 for entry in entries):
        raise ValueError("positive whole numbers, as a list or separated by commas")
    return [int(entry) for entry in entries]


def operator_names(value: object) -> list[str]:
    """A kernel's name, as torch_npu's errors give it, stands for its operator."""
    names = [OPERATOR_OF.get(entry, entry) for entry in _entries(value) if entry]
    if not set(names) <= KERNELS.keys():
        raise ValueError(f"names among {', '.join(KERNELS)}, as a list or separated by commas")
    return names


def positive_number(value: object) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError("a positive number")
    return number


def whole_number(value: object) -> int:
    if not str(value).isdecimal():
        raise ValueError("a whole number, 0 or more")
    return int(str(value))


# MindSpeed's names for Megatron's cp_comm_type.
CONTEXT_PARALLEL_ALGOS = {
    "ulysses_cp_algo": "a2a",
    "megatron_cp_algo": "p2p",
    "kvallgather_cp_algo": "all_gather",
    "hybrid_cp_algo": "a2a+p2p",
}


def context_parallel_algo(value: object) -> str:
    if str(value) not in CONTEXT_PARALLEL_ALGOS:
        raise ValueError(f"one of {', '.join(CONTEXT_PARALLEL_ALGOS)}")
    return str(value)


def folder_path(value: object) -> str:
    if not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise ValueError("the path of a folder")
    return os.fspath(value)


def name_or_path(value: object) -> str:
    if not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise ValueError("a folder, or a name on the Hugging Face Hub")
    return os.fspath(value)


def pairs_of_words(value: object) -> list[str]:
    if not isinstance(value, list | tuple) or len(value) % 2:
        raise ValueError("keys and values in turn, such as add_bos_token true")
    return [str(word) for word in value]


def positive_whole_number(value: object) -> int:
    if not (str(value).isdecimal() and int(str(value))):
        raise ValueError("a whole number, 1 or more")
    return int(str(value))


def module_names(value: object) -> list[str]:
    words = value if isinstance(value, list | tuple) else [value]
    return [name for word in words for name in _entries(word) if name]
