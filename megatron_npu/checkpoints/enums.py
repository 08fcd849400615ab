"""Enums pickled by value, which is the one form that Megatron's loaders allow.

Python 3.10 pickles a signal by its name, and 3.11 did so for every enum until 3.11.5.
"""

import pickle
from enum import Enum
from typing import Any


def by_value(member: Enum, protocol: object = None) -> tuple[type[Enum], tuple[Any]]:
    """Stands for an enum's `__reduce_ex__`."""
    return type(member), (member.value,)


class Pickler(pickle.Pickler):
    """Pickles enums by value on every Python, in a process that is not adapted too."""

    def reducer_override(self, value: object) -> Any:
        return by_value(value) if isinstance(value, Enum) else NotImplemented
