"""Write Megatron's indexed dataset in constant memory.

Megatron's own builder keeps lists that grow with the corpus.
"""

import struct
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy
from numpy.typing import DTypeLike, NDArray

from megatron_npu.files import atomic_write

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_DTYPE_CODES = {"int32": 4, "uint16": 8}
_BLOCK = 2**20


class Documents(NamedTuple):
    """A batch of tokenized documents as three flat arrays, which are cheap to send and to write."""

    tokens: NDArray[Any]
    lengths: NDArray[Any]  # of each sequence
    sequences: NDArray[Any]  # how many each document has

    @classmethod
    def of(cls, documents: Sequence[list[list[int]]], dtype: DTypeLike) -> "Documents":
        """Flatten documents, each of which is a list of sequences of token ids."""
        rows = [numpy.array(ids, dtype) for document in documents for ids in document]
        return cls(
            tokens=numpy.concatenate([numpy.empty(0, dtype), *rows]),
            lengths=numpy.array([len(row) for row in rows], "<i4"),
            sequences=numpy.array([len(document) for document in documents], "<i4"),
        )


class IndexedWriter:
    """Writes a .bin file of tokens and its .idx file.

    Both appear when `files` closes, and neither if it closes on an error.
    """

    def __init__(self, prefix: str, dtype: DTypeLike, files: ExitStack) -> None:
        self._dtype = numpy.dtype(dtype)
        self._index = files.enter_context(atomic_write(Path(f"{prefix}.idx")))
        self._data = files.enter_context(atomic_write(Path(f"{prefix}.bin")))
        # The index starts with counts, so its arrays wait on disk until those are known.
        folder = Path(prefix).parent
        self._lengths = files.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._sequences = files.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self.tokens = self.documents = 0

    def add(self, documents: Documents) -> None:
        """Append a batch of documents."""
        self._data.write(documents.tokens.tobytes())
        self._lengths.write(documents.lengths.tobytes())
        self._sequences.write(documents.sequences.tobytes())
        self.tokens += len(documents.tokens)
        self.documents += len(documents.sequences)

    def finish(self) -> None:
        """Write the index, after the last batch.

        It holds a header, each sequence's length, each sequence's offset in bytes, and the number
        of each document's first sequence.
        """
        sequences = self._lengths.tell() // 4
        code = _DTYPE_CODES[self._dtype.name]
        self._index.write(_MAGIC)
        self._index.write(struct.pack("<QBQQ", _VERSION, code, sequences, self.documents + 1))
        self._index.writelines(block.tobytes() for block in _blocks(self._lengths))
        offsets = _starts(self._lengths)
        self._index.writelines((block * self._dtype.itemsize).tobytes() for block in offsets)
        self._index.writelines(block.tobytes() for block in _starts(self._sequences))
        self._index.write(struct.pack("<q", sequences))
        for file in (self._index, self._data):  # so that a full disk shows before either is renamed
            file.flush()


def _blocks(file: IO[bytes]) -> Iterator[NDArray[Any]]:
    file.seek(0)
    while block := file.read(_BLOCK):
        yield numpy.frombuffer(block, "<i4")


def _starts(file: IO[bytes]) -> Iterator[NDArray[Any]]:
    """Yield, in blocks, the sum of all earlier sizes for each size in `file`."""
    before = 0
    for sizes in _blocks(file):
        ends = before + sizes.cumsum(dtype="<i8")
        yield ends - sizes
        before = ends[-1]
