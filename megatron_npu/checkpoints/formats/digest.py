"""A hash of a model's weights, by which an adapter knows its base."""

import collections
import hashlib
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_BUDGET = 2**32  # bytes


class Part(NamedTuple):
    """One layer's or one expert's tensor, which is read only if it is hashed."""

    key: str
    size: int  # in bytes
    read: Callable[[], Tensor]


def digest_of(parts: Sequence[Part]) -> str:
    """Hash all of a model of up to 4 GiB, and of a larger one that much, from evenly spaced layers.

    Each kind of weight is always among them, so merging any adapter changes the hash.
    """
    stride = max(math.ceil(sum(part.size for part in parts) / _BUDGET), 1)
    kinds = collections.defaultdict(list)
    for part in parts:
        kinds[re.sub(r"(?<=\.)\d+\.|\d+$", "", part.key)].append(part)
    hashes = [_hash(part.read()) for alike in kinds.values() for part in alike[::stride]]
    return hashlib.sha256(b"".join(sorted(hashes))).hexdigest()[:32]  # keys vary with the layers


def _hash(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.flatten().view(torch.uint8).numpy().data).digest()
