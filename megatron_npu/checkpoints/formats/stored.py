"""A model's weights on disk, under the keys of a torch_dist checkpoint, whatever their format."""

import functools
import hashlib
import itertools
import math
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_npu.checkpoints.formats.digest import Part, digest_of

Index = tuple[int, ...]
EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
_FINGERPRINTED = re.compile(r"(final_layernorm|linear_proj)\.weight$")
# A norm as a module of its own, and as a part of the projection after it.
MLP_NORM_KEYS = ("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
_NORM_KEYS = (
    MLP_NORM_KEYS,
    ("kv_layernorm.", "linear_kv_up_proj.layer_norm_"),
    ("q_layernorm.", "linear_q_up_proj.layer_norm_"),
)


def other_spellings(key: str) -> list[str]:
    """Return the keys that the other --transformer-impl may have for the same tensor."""
    pairs = (each for pair in _NORM_KEYS for each in (pair, pair[::-1]))
    return [key.replace(one, other) for one, other in pairs if one in key]


class StoredWeights(ABC):
    """`args` has the model's arguments, and `shapes` the whole shape of each of its tensors."""

    folder: Path
    args: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]

    @abstractmethod
    def dtype(self, key: str) -> torch.dtype: ...

    @abstractmethod
    def read(self, key: str, index: Index = ()) -> Tensor:
        """Return a tensor or, where layers or experts are stacked, its part at `index`."""

    def fingerprint(self) -> str:
        """Hash a few tensors, as a first and quick test of whether this is an adapter's base."""
        digest = hashlib.sha256()
        for key in sorted(key for key in self.shapes if _FINGERPRINTED.search(key))[:3]:
            first_layer = (0,) * (len(self.shapes[key]) - 2)
            digest.update(self.read(key, first_layer).view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()[:16]

    def digest(self) -> str:
        """Hash every kind of weight, in a way that no parallel layout changes."""
        parts = {}
        for key, shape in self.shapes.items():
            stacked = () if ".conv1d." in key else shape[:-2]  # the layers and the experts
            for index in itertools.product(*map(range, stacked)):
                size = math.prod(shape[-2:]) * self.dtype(key).itemsize
                read = functools.partial(self._without_padding, key, index)
                parts[key, index] = Part(key, size, read)
        return digest_of([parts[place] for place in sorted(parts)])

    def _without_padding(self, key: str, index: Index) -> Tensor:
        is_vocabulary = key.endswith(("word_embeddings.weight", "output_layer.weight"))
        return self.read(key, index)[: self.args.get("valid_vocab_size") if is_vocabulary else None]
