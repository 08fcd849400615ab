"""Atomic writes, and what a killed writer leaves behind."""

import os
from pathlib import Path

import pytest

from megatron_npu import files
from tests.support import python, write_files

pytestmark = [pytest.mark.host, pytest.mark.newest]

KILLED = """
import os, pathlib, sys
from megatron_npu import files
folder = pathlib.Path(sys.argv[1])
with files.atomic_write(folder / "a"), files.atomic_folder(folder / "b"):
    os._exit(0)
"""


def test_the_next_writer_removes_what_a_dead_one_left_and_nothing_else(tmp_path):
    python(KILLED, tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    running = f".c.{files._machine()}-{os.getppid()}-000000.partial"
    elsewhere, old = (f".{name}.00000000-1-000000.partial" for name in "de")
    write_files(tmp_path, dict.fromkeys((running, elsewhere, old, ".notes.partial"), ""))
    for name in (old, ".notes.partial"):
        os.utime(tmp_path / name, (0, 0))
    with files.atomic_write(tmp_path / "f"):
        pass
    assert {path.name for path in tmp_path.iterdir()} == {running, elsewhere, ".notes.partial", "f"}


def test_a_folder_that_cannot_be_exchanged_stays_as_it_was(tmp_path):
    before = {"old": "1", "same": "2", "in the way": "3"}
    write_files(tmp_path / "a", before)
    with (
        pytest.raises(FileExistsError),
        files.atomic_folder(tmp_path / "a", Path("old").__eq__) as new,
    ):
        write_files(new, {"added": "", "same": "", "in the way/file": ""})
    assert {path.name: path.read_text() for path in (tmp_path / "a").iterdir()} == before


def test_an_existing_folder_is_filled_from_within(tmp_path):
    """It may be a mount point, which can be neither replaced nor reached by a rename."""
    (folder := tmp_path / "b").mkdir()
    python(KILLED, tmp_path)
    assert len(list(folder.iterdir())) == 1
    assert files.is_empty(folder)
    inode = folder.stat().st_ino
    with files.atomic_folder(folder) as new:
        assert new.is_relative_to(folder)
        write_files(new, {"model": ""})
    assert (folder.stat().st_ino, list(folder.iterdir())) == (inode, [folder / "model"])
