"""Write files so that a reader finds the old one or the whole new one."""

import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        if partial.exists():
            partial.unlink()


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which then takes the place of `path`."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{path.name}.", path.parent) as scratch:
        (new := Path(scratch, "new")).mkdir()
        yield new
        old = path.rename(Path(scratch, "old")) if path.exists() else None
        try:
            new.rename(path)
        except BaseException:
            if old and not path.exists():
                old.rename(path)
            raise
