"""Megatron's torch_dist checkpoints, one layer's or one expert's tensor at a time.

A tensor's key names all its layers: its first axes count the layers, and then the experts.
"""

import argparse
import hashlib
import io
import itertools
import json
import pickle
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from megatron_npu.checkpoints.formats import inert_pickle
from megatron_npu.errors import CheckpointError

TRACKER = "latest_checkpointed_iteration.txt"
_DATA_FILE, _COMMON_OBJECT = "__0_0.distcp", "common_state/shard_0_1"
# The norm before an MLP, as a module of its own and as a part of the first projection.
MLP_NORM_KEYS = ("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
_TELLING = re.compile(r"(final_layernorm|linear_proj)\.weight$")
Index = tuple[int, ...]


def is_checkpoint(path: Path) -> bool:
    return any(any(path.glob(name)) for name in (TRACKER, ".metadata", "mp_rank_00*"))


def tracked(path: Path, step: int | None = None) -> Path:
    """The folder of the iteration that `path` tracks, unless it is such a folder itself."""
    if (path / TRACKER).is_file():
        named = (path / TRACKER).read_text(encoding="utf-8-sig", errors="replace").strip()
        named = str(step or named)
        path = path / (f"iter_{int(named):07}" if named.isdecimal() else "release")
    return path


def read_metadata(folder: Path) -> Any:
    try:
        with (folder / ".metadata").open("rb") as file:
            return inert_pickle.load(file)
    except Exception as error:  # unpickling raises anything
        raise CheckpointError(f"{folder} is damaged or incomplete: {error!r}") from None


def latest(path: Path, step: int | None = None) -> Path:
    if not ((path := tracked(path, step)) / ".metadata").is_file():
        raise CheckpointError(
            f"{path} is no torch_dist checkpoint. Make one with `megatron-npu convert`, or by "
            "training with --ckpt-format torch_dist."
        )
    return path


def _unpickled(source: Any) -> Any:
    return torch.load(source, "cpu", pickle_module=inert_pickle, weights_only=False)


class Reader:
    def __init__(self, path: Path) -> None:
        self.folder = latest(path)
        described = read_metadata(self.folder)
        try:
            self._entries, places = described.state_dict_metadata, described.storage_data
            self._places = {(at.fqn, tuple(at.offset or ())): info for at, info in places.items()}
            self.args: dict[str, Any] = vars(self._common().get("args") or argparse.Namespace())
        except Exception as error:  # unpickling raises anything
            raise CheckpointError(f"{self.folder} is damaged or incomplete: {error!r}") from None
        self.shapes = {
            key: tuple(entry.size)
            for key, entry in self._entries.items()
            if isinstance(entry, dcp.TensorStorageMetadata) and "optimizer." not in key
        }

    @property
    def is_torch_dcp(self) -> bool:
        """FSDP's format, with the same files and the modules' own names."""
        return "args" in self._entries

    def dtype(self, key: str) -> torch.dtype:
        return self._entries[key].properties.dtype

    def fingerprint(self) -> str:
        """Of a few small tensors that any training changes."""
        digest = hashlib.sha256()
        for key in sorted(filter(_TELLING.search, self.shapes))[:3]:
            first_layer = (0,) * (len(self.shapes[key]) - 2)
            digest.update(self.read(key, first_layer).view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()[:16]

    def read(self, key: str, index: Index = ()) -> Tensor:
        """Join the shards that the ranks saved."""
        depth, whole = (
            len(index),
            torch.empty(self.shapes[key][len(index) :], dtype=self.dtype(key)),
        )
        for chunk in self._entries[key].chunks:
            within = tuple(i - start for i, start in zip(index, chunk.offsets, strict=False))
            if all(0 <= i < size for i, size in zip(within, chunk.sizes, strict=False)):
                shard = self._load(key, tuple(chunk.offsets)).view(chunk.sizes)[within]
                if shard.shape == whole.shape:
                    return shard
                spans = zip(chunk.offsets[depth:], chunk.sizes[depth:], strict=True)
                whole[tuple(slice(start, start + size) for start, size in spans)] = shard
        return whole

    def _bytes(self, key: str, offsets: Index) -> io.BytesIO:
        place = self._places[key, offsets]
        with (self.folder / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            return io.BytesIO(file.read(place.length))

    def _load(self, key: str, offsets: Index) -> Tensor:
        try:
            return torch.load(self._bytes(key, offsets), "cpu", weights_only=True).contiguous()
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
            raise CheckpointError(
                f"{key} in {self.folder} is damaged or missing: {error}"
            ) from None

    def _common(self) -> dict[str, Any]:
        if self.is_torch_dcp:
            return {"args": _unpickled(self._bytes("args", ()))}
        is_apart = _COMMON_OBJECT not in self._entries  # as older releases save it
        source = self.folder / "common.pt" if is_apart else self._bytes(_COMMON_OBJECT, ())
        state = _unpickled(source)
        return state if is_apart else state[0]


class Writer:
    """Writes a release checkpoint: weights and arguments, with no state of training."""

    def __init__(self, root: Path) -> None:
        self._root, self._folder = root, root / "release"
        self._folder.mkdir()
        self._entries: dict[str, Any] = {}
        self._places: dict[dcp.MetadataIndex, _StorageInfo] = {}
        self._with_extra_state: dict[str, Index] = {}

    def write(self, key: str, tensor: Tensor, index: Index, counts: Index) -> None:
        """`index` says which of `counts` layers and experts this is."""
        offsets = torch.Size((*index, *[0] * tensor.dim()))
        shard = tensor.contiguous()[(None,) * len(index)]
        properties, size = dcp.TensorProperties(tensor.dtype), torch.Size((*counts, *tensor.shape))
        entry = self._entries.setdefault(key, dcp.TensorStorageMetadata(properties, size, []))
        self._append(dcp.MetadataIndex(key, offsets, len(entry.chunks)), shard)
        entry.chunks.append(dcp.ChunkStorageMetadata(offsets, shard.shape))
        if "linear_" in key:
            self._with_extra_state[key.rpartition(".")[0]] = counts
        if key.endswith("self_attention.linear_proj.weight"):
            self._with_extra_state[key.replace("linear_proj.weight", "core_attention")] = counts

    def _write_no_extra_state(self, module: str, counts: Index) -> None:
        """Stock Megatron looks for the state of fp8 even where there is none."""
        counts = counts or (1,)
        for index in itertools.product(*map(range, counts)):
            at, of = (".".join(map(str, numbers)) for numbers in (index, counts))
            key = f"{module}._extra_state/shard_{at}_{of}"
            self._entries[key] = dcp.BytesStorageMetadata()
            self._append(dcp.MetadataIndex(key), [None])

    def finish(self, args: dict[str, Any]) -> None:
        for module, counts in self._with_extra_state.items():
            self._write_no_extra_state(module, counts)
        described = dcp.Metadata(self._entries, planner_data={}, storage_data=self._places)
        (self._folder / ".metadata").write_bytes(pickle.dumps(described))
        common = {"args": argparse.Namespace(**args), "checkpoint_version": 3.0, "iteration": 0}
        torch.save(common, self._folder / "common.pt")
        backends = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
        (self._folder / "metadata.json").write_text(json.dumps(backends))
        (self._root / TRACKER).write_text("release")

    def _append(self, index: dcp.MetadataIndex, value: Any) -> None:
        with (self._folder / _DATA_FILE).open("ab") as file:
            start = file.tell()
            torch.save(value, file)
            self._places[index] = _StorageInfo(_DATA_FILE, start, file.tell() - start)
