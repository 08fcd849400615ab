"""Write files so that a reader finds the old one or the whole new one.

What is being written has a hidden name that ends in `.partial` and says which process writes it. A
killed process cannot remove it, so the next one that writes into the same folder does.
"""

import contextlib
import functools
import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

_PARTIAL = re.compile(r"\..+\.(?P<machine>[0-9a-f]{8})-(?P<pid>\d+)-[0-9a-f]{6}\.partial")
_ABANDONED_AFTER = 24 * 3600  # seconds without a write, for a writer that we cannot see


@contextmanager
def atomic_write(path: Path, mode: str = "wb") -> Iterator[IO[Any]]:
    """Yield a file that takes the place of `path` once it is complete."""
    partial = _partial_of(path)
    try:
        with partial.open(mode) as file:
            yield file
        partial.replace(path)
    finally:
        if partial.exists():
            partial.unlink()


@contextmanager
def atomic_folder(
    path: Path,
    is_replaced: Callable[[Path], bool] = lambda name: False,
    marks: Collection[str] = (),
) -> Iterator[Path]:
    """Yield an empty folder, whose files move to `path` once they are all complete.

    Of the files already there, only those of the same names and those for which `is_replaced` holds
    are deleted. `marks` name the files by which a reader takes the folder for complete.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    is_there = path.is_dir()  # and perhaps a mount point, into which no file can be moved
    with scratch_beside(path / "new" if is_there else path) as scratch:
        (new := scratch / "new").mkdir()
        yield new
        if path.is_dir():
            _exchange(path, new, scratch / "old", is_replaced, marks)
        else:
            new.replace(path)


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yield an empty folder on the same disk as `path`, and remove it afterwards."""
    scratch = _partial_of(path)
    try:
        scratch.mkdir()
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def files_in(folder: Path) -> list[Path]:
    """Return the files in a folder and below it, relative to it, but for those being written.

    A link counts as a file.
    """
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    names = (path.relative_to(folder) for path in paths)
    return sorted(name for name in names if not _PARTIAL.fullmatch(name.parts[0]))


def is_empty(folder: Path) -> bool:
    """Whether a folder holds nothing, or only what one of our writers has not finished."""
    return all(_PARTIAL.fullmatch(path.name) for path in folder.iterdir())


def _exchange(
    path: Path, new: Path, old: Path, is_replaced: Callable[[Path], bool], marks: Collection[str]
) -> None:
    """Move the old files out and the new ones in, and move all back if that fails."""
    incoming = sorted(files_in(new), key=lambda name: name.name in marks)
    outgoing = [name for name in files_in(path) if name in incoming or is_replaced(name)]
    outgoing.sort(key=lambda name: name.name not in marks)
    with ExitStack() as undo:
        for source, target, names in ((path, old, outgoing), (new, path, incoming)):
            for name in names:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                (source / name).rename(target / name)
                undo.callback((target / name).rename, source / name)
        undo.pop_all()
    for folder in {name.parent for name in outgoing} - {Path()}:
        with contextlib.suppress(OSError):  # unless it is empty now
            (path / folder).rmdir()


def _partial_of(path: Path) -> Path:
    _remove_abandoned(path.absolute().parent)
    writer = f"{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:6]}"
    return path.with_name(f".{path.name}.{writer}.partial")


def _machine() -> str:
    """A name for the processes that see each other's ids. A container may have the host's name."""
    namespace = Path("/proc/self/ns/pid")
    identity = socket.gethostname(), namespace.stat().st_ino if namespace.exists() else 0
    return f"{zlib.crc32(repr(identity).encode()):08x}"


@functools.lru_cache(maxsize=1)  # a run may write thousands of files into one folder
def _remove_abandoned(folder: Path) -> None:
    for path in folder.glob(".*.partial"):
        with contextlib.suppress(OSError):  # another process may be doing the same
            if not _is_abandoned(path):
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def _is_abandoned(path: Path) -> bool:
    if not (writer := _PARTIAL.fullmatch(path.name)):
        return False
    if writer["machine"] == _machine():
        try:
            os.kill(int(writer["pid"]), 0)  # which only asks whether it exists
        except ProcessLookupError:
            return True
    last_write = max(part.stat().st_mtime for part in (path, *path.rglob("*")))
    return time.time() - last_write > _ABANDONED_AFTER
