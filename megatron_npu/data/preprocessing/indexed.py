"""Write Megatron's indexed dataset. Its own builder keeps a list that grows with the corpus."""

import functools
import struct
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy

from megatron_npu.files import atomic_write

_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_DTYPE_CODES = {"int32": 4, "uint16": 8}
_BLOCK = 2**20


class Documents(NamedTuple):
    tokens: Any
    lengths: Any  # of each sequence
    sequences: Any  # how many each document has

    @classmethod
    def of(cls, documents: Sequence[list[list[int]]], dtype: Any) -> "Documents":
        rows = [numpy.array(ids, dtype) for document in documents for ids in document]
        sizes = (numpy.array([*map(len, each)], "<i4") for each in (rows, documents))
        return cls(numpy.concatenate([numpy.empty(0, dtype), *rows]), *sizes)


class IndexedWriter:
    """Both files appear when `files` closes, and neither if it closes on an error."""

    def __init__(self, prefix: str, dtype: Any, files: ExitStack) -> None:
        self._dtype = numpy.dtype(dtype)
        self._index, self._data = (
            files.enter_context(atomic_write(Path(prefix + suffix))) for suffix in (".idx", ".bin")
        )
        spool: Any = functools.partial(tempfile.TemporaryFile, dir=Path(prefix).parent)
        self._lengths, self._sequences = files.enter_context(spool()), files.enter_context(spool())
        self.tokens = self.documents = 0

    def add(self, documents: Documents) -> None:
        for file, array in zip(
            (self._data, self._lengths, self._sequences), documents, strict=True
        ):
            file.write(array.tobytes())
        self.tokens += len(documents.tokens)
        self.documents += len(documents.sequences)

    def finish(self) -> None:
        """A header, each sequence's length, its offset in bytes, and each document's first one."""
        counts = self._lengths.tell() // 4, self.documents + 1
        self._index.write(_MAGIC)
        self._index.write(struct.pack("<QBQQ", _VERSION, _DTYPE_CODES[self._dtype.name], *counts))
        self._index.writelines(block.tobytes() for block in _blocks(self._lengths))
        offsets = _starts(self._lengths)
        self._index.writelines((block * self._dtype.itemsize).tobytes() for block in offsets)
        self._index.writelines(block.tobytes() for block in _starts(self._sequences))
        self._index.write(struct.pack("<q", counts[0]))
        for file in (self._index, self._data):  # so that a full disk shows before either is renamed
            file.flush()


def _blocks(file: IO[bytes]) -> Iterator[Any]:
    file.seek(0)
    while block := file.read(_BLOCK):
        yield numpy.frombuffer(block, "<i4")


def _starts(file: IO[bytes]) -> Iterator[Any]:
    before = 0
    for sizes in _blocks(file):
        ends = before + sizes.cumsum(dtype="<i8")
        yield ends - sizes
        before = ends[-1]
