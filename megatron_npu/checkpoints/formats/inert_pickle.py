"""Unpickle a checkpoint's description without running what it names. Also a `pickle_module`."""

import argparse
import collections
import pickle
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem, metadata

_DATA = (
    *(argparse.Namespace, collections.OrderedDict, torch.Size, torch.serialization._get_layout),
    *(metadata.Metadata, metadata.MetadataIndex, metadata.ChunkStorageMetadata),
    *(metadata.TensorStorageMetadata, metadata.TensorProperties, metadata._MEM_FORMAT_ENCODING),
    *(filesystem._StorageInfo, torch._utils._rebuild_tensor_v2),
)
_ALLOWED = {(kind.__module__, kind.__name__): kind for kind in _DATA}
_ALLOWED["megatron.core.dist_checkpointing.strategies.torch", "MCoreMetadata"] = metadata.Metadata


class Inert:
    """Takes the place of any other object, and accepts whatever pickle hands it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = __call__ = __init__


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return _ALLOWED.get((module, name), Inert)


def load(file: Any, **settings: Any) -> Any:
    return Unpickler(file, **settings).load()
