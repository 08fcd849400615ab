"""Read and write Megatron's torch_dist checkpoints, one layer's or one expert's tensor at a time.

Megatron may stack the same tensor of all layers, and of all experts, under one key. The leading
axes then count the layers and the experts, and an `Index` picks one of them.
"""

import argparse
import io
import itertools
import json
import pickle
import re
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from megatron_npu.checkpoints import enums
from megatron_npu.checkpoints.formats import inert_pickle
from megatron_npu.checkpoints.formats.stored import Index, StoredWeights
from megatron_npu.errors import CheckpointError

TRACKER = "latest_checkpointed_iteration.txt"
_DATA_FILE = "__0_0.distcp"
_COMMON_OBJECT = "common_state/shard_0_1"


def is_checkpoint(path: Path) -> bool:
    """Whether a folder holds Megatron's iterations or is one, in any format, complete or not."""
    return any(any(path.glob(name)) for name in (TRACKER, ".metadata", "mp_rank_00*"))


def is_tracked(folder: str | Path | None) -> bool:
    """Whether a folder is named and has a tracker, so that Megatron would resume from it."""
    return bool(folder) and Path(str(folder), TRACKER).is_file()


def tracked(path: Path, step: int | None = None) -> Path:
    """Return the folder of the latest iteration, or of `step`. Without a tracker, return `path`."""
    if not is_tracked(path):
        return path
    named = str(step or (path / TRACKER).read_text("utf-8-sig", errors="replace").strip())
    if named == "release":
        return path / named
    if not (named.isascii() and named.isdecimal() and len(named) < 20):
        raise CheckpointError(
            f"{path / TRACKER} holds {named[:40]!r}, which is neither an iteration's number nor "
            f"the word release. {how_to_track(path)}"
        )
    return path / f"iter_{int(named):07}"


def iteration_of(folder: Path) -> int | None:
    """Return the number in the name of one iteration's folder, or None for any other name."""
    found = re.fullmatch(r"iter_(\d{7,})", folder.name)
    return int(found[1]) if found else None


def iterations_in(path: Path) -> list[int]:
    """Return the numbers of the iterations that a folder holds, complete or not."""
    numbers = map(iteration_of, path.glob("iter_*"))
    return sorted(number for number in numbers if number is not None)


def how_to_track(path: Path) -> str:
    """The remedy for a tracker that is missing or wrong."""
    names = [*map(str, iterations_in(path)[-5:])]
    if (path / "release").is_dir():
        names.insert(0, "release")
    there = f"The folder has {', '.join(names)}." if names else "The folder has none."
    return f"Write the iteration to load into {TRACKER}. {there}"


def read_metadata(folder: Path) -> dcp.Metadata:
    """Return PyTorch's list of what an iteration holds, in the torch_dist or torch_dcp format."""
    try:
        with (folder / ".metadata").open("rb") as file:
            return inert_pickle.load(file)
    except Exception as error:  # unpickling raises anything
        raise CheckpointError(f"{folder} is damaged or incomplete: {error!r}") from None


def cut_files(folder: Path) -> list[str]:
    """Say which of an iteration's data files are missing, or shorter than its metadata says."""
    needed: dict[str, int] = {}
    for place in getattr(read_metadata(folder), "storage_data", {}).values():
        end = place.offset + place.length
        needed[place.relative_path] = max(end, needed.get(place.relative_path, 0))
    problems = []
    for name, size in sorted(needed.items()):
        if not (folder / name).is_file():
            problems.append(f"{name} is missing")
        elif (actual := (folder / name).stat().st_size) < size:
            problems.append(f"{name} is cut short, at {actual} of its {size} bytes")
    return problems


def _readable(path: Path) -> Path:
    """Return the same folder as `tracked`, and refuse one that `Reader` cannot read."""
    path = tracked(path)
    if not path.exists() and is_tracked(path.parent):
        raise CheckpointError(f"{path} does not exist. {how_to_track(path.parent)}")
    if not (path / ".metadata").is_file():
        raise CheckpointError(
            f"{path} is no torch_dist checkpoint. Make one with `megatron-npu convert`, or by "
            "training with --ckpt-format torch_dist."
        )
    return path


def _unpickled(source: Path | BinaryIO) -> Any:
    return torch.load(source, "cpu", pickle_module=inert_pickle, weights_only=False)


class Reader(StoredWeights):
    """One iteration in the torch_dist or torch_dcp format, whichever layout saved it."""

    def __init__(self, path: Path) -> None:
        self.folder = _readable(path)
        described = read_metadata(self.folder)
        try:
            self._entries: dict[str, Any] = described.state_dict_metadata
            places = described.storage_data
            self._places = {(at.fqn, tuple(at.offset or ())): info for at, info in places.items()}
            self.args = vars(self._common().get("args") or argparse.Namespace())
        except Exception as error:  # unpickling raises anything
            cause = next(iter(cut_files(self.folder)), repr(error))
            raise CheckpointError(f"{self.folder} is damaged or incomplete: {cause}") from None
        self._sorted: dict[tuple[str, int], dict[Index, list[Any]]] = {}
        self.shapes = {
            key: tuple(entry.size)
            for key, entry in self._entries.items()
            if isinstance(entry, dcp.TensorStorageMetadata) and "optimizer." not in key
        }

    @property
    def is_torch_dcp(self) -> bool:
        """Whether this is FSDP's format, whose keys are the parameters' own names.

        This goes by the content. By its files alone, a torch_dist checkpoint that has lost its
        metadata.json would pass for one.
        """
        return "args" in self._entries

    def dtype(self, key: str) -> torch.dtype:
        return self._entries[key].properties.dtype

    def read(self, key: str, index: Index = ()) -> Tensor:
        """Return a tensor, or its part at `index`, joined from the shards that the ranks saved."""
        depth = len(index)
        whole = torch.empty(self.shapes[key][depth:], dtype=self.dtype(key))
        for chunk in self._chunks_by_index(key, depth).get(index, ()):
            within = tuple(i - start for i, start in zip(index, chunk.offsets, strict=False))
            shard = self._load(key, tuple(chunk.offsets)).view(chunk.sizes)[within]
            if shard.shape == whole.shape:
                return shard
            spans = zip(chunk.offsets[depth:], chunk.sizes[depth:], strict=True)
            whole[tuple(slice(start, start + size) for start, size in spans)] = shard
        return whole

    def _chunks_by_index(self, key: str, depth: int) -> dict[Index, list[Any]]:
        """Sort a key's shards by layer and expert, of which there may be tens of thousands."""
        if (key, depth) not in self._sorted:
            found = self._sorted[key, depth] = {}
            for chunk in self._entries[key].chunks:
                spans = zip(chunk.offsets[:depth], chunk.sizes[:depth], strict=True)
                for index in itertools.product(*(range(start, start + n) for start, n in spans)):
                    found.setdefault(index, []).append(chunk)
        return self._sorted[key, depth]

    def _bytes(self, key: str, offsets: Index) -> io.BytesIO:
        place = self._places[key, offsets]
        with (self.folder / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            return io.BytesIO(file.read(place.length))

    def _load(self, key: str, offsets: Index) -> Tensor:
        try:
            return torch.load(self._bytes(key, offsets), "cpu", weights_only=True).contiguous()
        except (OSError, EOFError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
            cause = next(iter(cut_files(self.folder)), error)
            raise CheckpointError(
                f"{key} in {self.folder} is damaged or missing: {cause}. Copy the checkpoint again."
            ) from None

    def _common(self) -> dict[str, Any]:
        """Load the state that is not sharded, which holds the arguments."""
        if self.is_torch_dcp:
            return {"args": _unpickled(self._bytes("args", ()))}
        if _COMMON_OBJECT in self._entries:
            return _unpickled(self._bytes(_COMMON_OBJECT, ()))[0]
        return _unpickled(self.folder / "common.pt")  # as older releases save it


class Writer:
    """Writes a release checkpoint: weights and arguments, with no state of training."""

    def __init__(self, root: Path) -> None:
        self._root, self._folder = root, root / "release"
        self._folder.mkdir()
        self._entries: dict[str, Any] = {}
        self._places: dict[dcp.MetadataIndex, _StorageInfo] = {}
        self._with_extra_state: dict[str, Index] = {}

    def write(self, key: str, tensor: Tensor, index: Index, counts: Index) -> None:
        """Append a tensor. `index` says which of `counts` stacked layers and experts it is."""
        offsets = torch.Size((*index, *[0] * tensor.dim()))
        shard = tensor.contiguous()[(None,) * len(index)]  # with an axis of 1 for each index
        properties = dcp.TensorProperties(tensor.dtype)
        size = torch.Size((*counts, *tensor.shape))
        entry = self._entries.setdefault(key, dcp.TensorStorageMetadata(properties, size, []))
        self._append(dcp.MetadataIndex(key, offsets, len(entry.chunks)), shard)
        entry.chunks.append(dcp.ChunkStorageMetadata(offsets, shard.shape))
        if "linear_" in key:
            self._with_extra_state[key.rpartition(".")[0]] = counts
        if key.endswith("self_attention.linear_proj.weight"):
            self._with_extra_state[key.replace("linear_proj.weight", "core_attention")] = counts

    def _write_no_extra_state(self, module: str, counts: Index) -> None:
        """Write a module's empty fp8 state, which upstream Megatron looks for even without fp8."""
        counts = counts or (1,)
        for index in itertools.product(*map(range, counts)):
            key = f"{module}._extra_state/shard_{_dotted(index)}_{_dotted(counts)}"
            self._entries[key] = dcp.BytesStorageMetadata()
            self._append(dcp.MetadataIndex(key), [None])

    def finish(self, args: dict[str, Any]) -> None:
        """Write the metadata, the arguments and the tracker, after the last tensor."""
        for module, counts in self._with_extra_state.items():
            self._write_no_extra_state(module, counts)
        described = dcp.Metadata(self._entries, planner_data={}, storage_data=self._places)
        with (self._folder / ".metadata").open("wb") as file:
            enums.Pickler(file).dump(described)
        common = {"args": argparse.Namespace(**args), "checkpoint_version": 3.0, "iteration": 0}
        torch.save(common, self._folder / "common.pt")
        backends = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
        (self._folder / "metadata.json").write_text(json.dumps(backends))
        (self._root / TRACKER).write_text("release")

    def _append(self, index: dcp.MetadataIndex, value: object) -> None:
        with (self._folder / _DATA_FILE).open("ab") as file:
            start = file.tell()
            torch.save(value, file)
            self._places[index] = _StorageInfo(_DATA_FILE, start, file.tell() - start)


def _dotted(numbers: Index) -> str:
    return ".".join(str(number) for number in numbers)
