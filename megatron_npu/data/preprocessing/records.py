"""Read a corpus's records one by one, each with its place in the file."""

import bz2
import csv
import functools
import io
import json
import lzma
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from megatron_npu.errors import DataError
from megatron_npu.extras import require

LARGEST = 2**24  # characters in one record
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_PIECE = 2**16
_NOT_UTF8 = "this is not UTF-8. Save the file as UTF-8"
_TOO_LARGE = f"the record has more than {LARGEST} characters. Split it into several"


class Record(NamedTuple):
    """One record, and its place in its file for error messages."""

    place: str
    value: Any  # or the DataError that says why this record alone could not be read
    size: int  # roughly, in characters

    def fields(self) -> dict[str, Any]:
        """Return the record's fields, or raise what is wrong with it."""
        if isinstance(self.value, DataError):
            raise self.value
        if not isinstance(self.value, dict):
            raise DataError('a record must be an object, like {"text": "..."}')
        return self.value


Reader = Callable[[Any, Path, Sequence[str]], Iterator[Record]]


def reader_of(path: Path) -> Reader:
    """Return the reader for the format that a file's name gives, or refuse the file."""
    if not path.is_file():
        raise DataError(f"{path} is not a file. Name each file, or use a pattern like *.jsonl.")
    name = path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path
    if name.suffix.lower() not in _READERS:
        raise DataError(
            f"Cannot tell the format of {path}. End its name in {', '.join(_READERS)}, and after "
            f"that in {', '.join(_COMPRESSED)} if it is compressed."
        )
    return _READERS[name.suffix.lower()]


def read(file: BinaryIO, path: Path, keys: Sequence[str]) -> Iterator[Record]:
    """Yield the records of an open file, decompressing it if need be.

    `keys` are the fields that will be used. A columnar format reads only those.
    """
    xopen = require("xopen")
    try:
        with xopen.xopen(file, "rb", threads=0) as stream:
            _check_later_streams(stream)
            yield from reader_of(path)(stream, path, keys)
    except DataError:
        raise
    except Exception as error:  # each library of compression has errors of its own
        raise DataError(f"Cannot read {path}, which may be damaged or cut short: {error}") from None


def is_valid_unicode(text: str) -> bool:
    """Return False for lone surrogates, which come from bad bytes or from bad JSON escapes."""
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _decoded(stream: Any) -> io.TextIOWrapper:
    # Bad bytes pass, so that a message can name their line.
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")


def _check_later_streams(stream: Any) -> None:
    """Have bz2 and lzma raise on a damaged later stream, which they take for trailing garbage."""
    for layer in (stream, getattr(stream, "raw", None)):
        if isinstance(layer, bz2.BZ2File | lzma.LZMAFile):
            vars(layer)["_buffer"].raw._trailing_error = ()


def _pieces(text: io.TextIOWrapper, path: Path, most: int) -> Iterator[tuple[str, str]]:
    """Yield the place and the text of each line, cut into pieces of at most `most` characters."""
    number = 1
    for piece in iter(functools.partial(text.readline, most), ""):
        place = f"{path}, line {number}"
        if piece.endswith("\n"):
            number += 1
        yield place, piece


def _whole_lines(stream: Any, path: Path) -> Iterator[str]:
    for place, piece in _pieces(_decoded(stream), path, LARGEST + 1):
        if len(piece.removesuffix("\n")) > LARGEST:
            raise DataError(f"{place}: {_TOO_LARGE}.")
        yield piece


def _lines(stream: Any, path: Path) -> Iterator[tuple[str, str]]:
    for number, piece in enumerate(_whole_lines(stream, path), 1):
        line = piece.removesuffix("\n").removeprefix("\ufeff")  # files joined by cat keep theirs
        if line and not line.isspace():
            yield f"{path}, line {number}", line


def _bad_encoding(line: str) -> DataError | None:
    if not is_valid_unicode(line):
        return DataError(_NOT_UTF8)
    if "\0" in line:  # UTF-16 without its mark passes for UTF-8
        return DataError("this holds a NUL character. Save the file as UTF-8")
    return None


def _text(stream: Any, path: Path, keys: Sequence[str]) -> Iterator[Record]:
    for place, line in _lines(stream, path):
        yield Record(place, _bad_encoding(line) or {"text": line}, len(line))


def _json(stream: Any, path: Path, keys: Sequence[str]) -> Iterator[Record]:
    """Read JSON Lines or one array. Both go by the name .json, so the first character decides."""
    stream = io.BufferedReader(stream, _PIECE)
    if stream.peek(_PIECE).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
        yield from _json_array(stream, path)
        return
    for place, line in _lines(stream, path):
        yield Record(place, _bad_encoding(line) or _json_line(line), len(line))


def _json_line(line: str) -> Any:
    try:
        return json.loads(line)
    except RecursionError:
        return DataError("the record is nested too deeply. Flatten it")
    except json.JSONDecodeError as error:
        return DataError(
            f"broken JSON ({error.msg} at column {error.colno}). Give each record one line, or "
            "make the file one array"
        )
    except ValueError:
        return DataError("a number has thousands of digits. Put it in quotes")


def _table(delimiter: str, stream: Any, path: Path, keys: Sequence[str]) -> Iterator[Record]:
    """Read CSV, whose first row names the columns."""
    csv.field_size_limit(LARGEST)
    lines = (line.replace("\0", "\udc00") for line in _whole_lines(stream, path))  # as bad bytes
    reader, names, last_line = csv.reader(lines, delimiter=delimiter, strict=True), None, 0
    try:
        for cells in reader:
            place, last_line = f"{path}, line {last_line + 1}", reader.line_num
            if not (text := "".join(cells)).strip():
                continue
            if names is None:
                names = _column_names(place, cells)
                continue
            yield Record(place, _bad_encoding(text) or _row(names, cells), len(text))
    except csv.Error as error:
        raise DataError(
            f"{path}, line {last_line + 1}: broken CSV ({error}). Put a cell that has a quote in "
            "quotes, and double that quote."
        ) from None


def _column_names(place: str, cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    if error := _bad_encoding("".join(names)):
        raise DataError(f"{place}: {error}.")
    if len(names) == 1 and (other := re.search("[;\t,]", names[0])):
        raise DataError(
            f"{place}: the columns seem to be separated by {other[0]!r}. Save the file as .csv "
            "with commas, or as .tsv with tabs."
        )
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise DataError(f"{place}: two columns are named {twice[0]!r}. Rename one.")
    return names


def _row(names: list[str], cells: list[str]) -> Any:
    if len(cells) < len(names) - names.count("") or any(cells[len(names) :]):
        return DataError(
            f"the row does not fit the header ({len(cells)} cells for {len(names)} columns). Put a "
            "cell that has a separator or a line break in quotes"
        )
    return dict(zip(names, cells, strict=False))


def _json_array(stream: Any, path: Path) -> Iterator[Record]:
    """Read one large JSON array piece by piece, so that it need not fit in memory."""
    ijson = require("ijson")
    found = ijson.sendable_list()
    place = str(path)
    count = 0  # of the records so far
    size = 0  # the characters since the last whole record
    parser = ijson.items_coro(found, "item")
    try:
        for place, piece in _pieces(_decoded(stream), path, _PIECE):
            if not is_valid_unicode(piece):
                raise DataError(f"{place}: {_NOT_UTF8}.")
            parser.send(piece.encode())
            size += len(piece)
            if size > LARGEST + _PIECE:
                raise DataError(f"{place}: {_TOO_LARGE}.")
            for value in found:
                count += 1
                where = f"{place} (the end of record {count})"
                yield Record(where, _plain(value, keeps_nulls=True), size // len(found))
            size = 0 if found else size
            found.clear()
        parser.close()
    except (ijson.JSONError, UnicodeDecodeError) as error:
        reason = str(error).partition("\n")[0]
        raise DataError(f"{place}: broken JSON after record {count} ({reason}).") from None


def _parquet(stream: Any, path: Path, keys: Sequence[str]) -> Iterator[Record]:
    table = require("pyarrow.parquet").ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    # With none of the keys, all columns are read, so that the message can list them.
    columns = [name for name in table.schema_arrow.names if name in keys] or None
    others = dict.fromkeys(table.schema_arrow.names, ...)  # so that they are reported as unread
    rows = (row for batch in table.iter_batches(64, columns=columns) for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        size = sum(len(str(value)) for value in row.values())
        if size > LARGEST:
            raise DataError(f"{path}, row {number}: {_TOO_LARGE}.")
        row = {name: _plain(value, keeps_nulls=False) for name, value in row.items()}
        yield Record(f"{path}, row {number}", others | row, size)


def _plain(value: Any, keeps_nulls: bool) -> Any:
    """Return a value as `json` would have read it.

    ijson reads fractions as decimals, and Parquet gives each object the keys of all others as null.
    """
    if isinstance(value, list):
        return [_plain(each, keeps_nulls) for each in value]
    if isinstance(value, dict):
        kept = ((key, x) for key, x in value.items() if keeps_nulls or x is not None)
        return {key: _plain(x, keeps_nulls) for key, x in kept}
    return float(value) if isinstance(value, Decimal) else value


_READERS: dict[str, Reader] = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".parquet": _parquet,
    ".csv": functools.partial(_table, ","),
    ".tsv": functools.partial(_table, "\t"),
    ".txt": _text,
}
