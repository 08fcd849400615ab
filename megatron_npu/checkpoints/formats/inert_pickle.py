"""Unpickle a checkpoint's metadata and arguments without running code that the file names.

A pickle may call any function, and Megatron's name classes that only its own release has. Here only
the classes that hold plain data are built. This module also serves as `torch.load`'s
`pickle_module`.
"""

import argparse
import collections
import enum
import pickle
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint import filesystem, metadata

_DATA = (
    argparse.Namespace,
    collections.OrderedDict,
    torch.Size,
    torch.serialization._get_layout,
    torch._utils._rebuild_tensor_v2,
    metadata.Metadata,
    metadata.MetadataIndex,
    metadata.ChunkStorageMetadata,
    metadata.TensorStorageMetadata,
    metadata.TensorProperties,
    metadata._MEM_FORMAT_ENCODING,
    filesystem._StorageInfo,
)
_ALLOWED = {(kind.__module__, kind.__name__): kind for kind in _DATA}
_ALLOWED["megatron.core.dist_checkpointing.strategies.torch", "MCoreMetadata"] = metadata.Metadata


class Inert:
    """Takes the place of any other object, and accepts whatever pickle hands it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = __call__ = __init__


def _member(owner: Any, name: Any) -> Any:
    """Stands for `getattr`, by which early releases of Python 3.11 pickle an enum's member."""
    return owner[name] if isinstance(owner, enum.EnumMeta) else Inert()


class Unpickler(pickle.Unpickler):
    """Builds dtypes and the allowed classes, and an `Inert` in the place of anything else."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module in ("builtins", "__builtin__") and name == "getattr":  # protocol 2 has the second
            return _member
        return _ALLOWED.get((module, name), Inert)


def load(file: BinaryIO, **settings: Any) -> Any:
    return Unpickler(file, **settings).load()
