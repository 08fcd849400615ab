"""Read a Hugging Face model's files from a folder or the Hub, and write them in shards."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_npu.errors import CheckpointError
from megatron_npu.extras import require
from megatron_npu.log import notice

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD_BYTES = 2**26, 2**32  # the least and the most
Region = tuple[int | slice, ...]


class Source:
    """A model to import. `name` is a folder, or a repository whose files are fetched as needed."""

    def __init__(self, name: str) -> None:
        self.name = name
        if (config := self.json("config.json")) is None:
            raise CheckpointError(
                f"{name} is neither a Megatron checkpoint nor a Hugging Face model: it has no "
                "config.json. Check the path, or the name on the Hub."
            )
        self.config: dict[str, Any] = config
        self._file_of: dict[str, Path] = {}

    def json(self, name: str) -> dict[str, Any] | None:
        """Return the content of one of the model's JSON files, or None if it has no such file."""
        if (path := self.find(name)) is None:
            return None
        try:
            return dict(json.loads(path.read_text(encoding="utf-8-sig")))
        except (ValueError, TypeError, RecursionError) as error:
            raise CheckpointError(f"{path} is no JSON object in UTF-8: {error}") from None

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return every tensor's shape from the files' headers. Call this before `read`."""
        shapes = {}
        for name in self._weight_files():
            if (path := self.find(name)) is None:
                if name != _WEIGHTS:
                    raise CheckpointError(f"{self.name} lacks {name}. Complete its download.")
                raise CheckpointError(
                    f"{self.name} has no {name}. We read only safetensors, since a .bin file can "
                    "run code: save the model again with Transformers."
                )
            with _opened(path) as file:
                for key in file.keys():  # noqa: SIM118
                    self._file_of[key] = path
                    shapes[key] = tuple(file.get_slice(key).get_shape())
        return shapes

    def _weight_files(self) -> list[str]:
        """Choose as Transformers does: the file that the config names, one file, or the shards."""
        name = self.config.get("transformers_weights") or (
            _WEIGHTS if self.find(_WEIGHTS) else _INDEX
        )
        if name.endswith(".index.json"):
            return sorted(set((self.json(name) or {}).get("weight_map", {}).values())) or [_WEIGHTS]
        if self.find(_INDEX):
            notice(
                f"{self.name} has both {name} and {_INDEX}. Like Transformers, we read the first."
            )
        return [name]

    def read(self, key: str, region: Region = ()) -> Tensor:
        """Read one tensor, or only a region of it.

        Its file is mapped anew each time, or the pages that were read would stay resident.
        """
        with _opened(self._file_of[key]) as file:
            return file.get_tensor(key)[region].clone(memory_format=torch.contiguous_format)

    def find(self, name: str) -> Path | None:
        """Return the local path of one of the model's files, or None if it has no such file."""
        if Path(self.name).exists() or self.name.startswith((".", "/")):
            path = Path(self.name, name)
            return path if path.is_file() else None
        hub = require("huggingface_hub")
        try:
            return Path(hub.hf_hub_download(self.name, name))
        except hub.errors.EntryNotFoundError:
            return None
        except Exception as error:  # of whichever library makes the request
            reason = str(error).strip().partition("\n")[0]
            raise CheckpointError(
                f"{self.name} is no folder, and the Hub does not give it: {reason}"
            ) from None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    safetensors = require("safetensors")
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path} is damaged or incomplete: {error}. Get it again.") from None


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        notice("Some weights are NaN or infinite: the run diverged. Export an earlier iteration.")
    require("safetensors.torch").save_file(tensors, path, {"format": "pt"})


def write_shards(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], total: int, largest: int
) -> None:
    """Write a model's tensors, `total` bytes in all, as one safetensors file or as several.

    A shard is held in memory until it is written, so it is no larger than the `largest` tensor. Its
    final name has the number of shards, so it first gets a provisional one.
    """
    least, most = _SHARD_BYTES
    limit = min(max(largest, least), most)
    written: list[list[str]] = []
    for shard in _in_shards(tensors, limit):
        write_tensors(folder / str(len(written)), shard)
        written.append(list(shard))
        shard.clear()  # frees the tensors before the next shard's are read
    if len(written) == 1:
        (folder / "0").rename(folder / _WEIGHTS)
        return
    file_of: dict[str, str] = {}
    for number, names in enumerate(written):
        file = f"model-{number + 1:05}-of-{len(written):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        file_of |= dict.fromkeys(names, file)
    write_json(folder / _INDEX, {"metadata": {"total_size": total}, "weight_map": file_of})


def _in_shards(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """Group tensors into shards of at most `limit` bytes. A larger tensor gets one to itself."""
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard
