"""The harness must not hide a failure."""

import contextlib
import os
import signal
import sys

import pytest

from tests.harness.ranks import RankDiedError, RankError, forked_ranks
from tests.support import forked, write_files

pytestmark = pytest.mark.host

SKIPS = """
import pytest
from tests.skips import needs_emulator

@needs_emulator
def test_declared(): ...

@pytest.mark.skip(reason="later")
def test_marked(): ...

def test_in_its_body():
    pytest.importorskip("no_such_package")

@pytest.mark.xfail(reason="known")
def test_expected_to_fail():
    assert False
"""


def test_a_skip_that_is_not_declared_fails(tmp_path):
    whole_module = "import pytest\npytest.skip('all of it', allow_module_level=True)"
    write_files(tmp_path, {"test_some.py": SKIPS, "test_all.py": whole_module})
    words = ["-m", "pytest", "-p", "tests.skips", "--continue-on-collection-errors", "-W", "ignore"]
    result = forked(*words, cwd=tmp_path, check=False, PYTEST_ADDOPTS=None)
    assert result.returncode == 1
    assert "2 failed, 1 skipped, 2 errors" in result.stdout
    for reason in ("later", "could not import", "xfail known", "all of it"):
        assert f"Unexpected skip: {reason}" in result.stdout


PROGRAM = """
import atexit, os, sys
atexit.register(print, "at exit")
print(__name__, sys.argv[1:], os.environ["WORD"], os.listdir())
sys.exit("a message")
"""


def test_a_fork_runs_a_program_as_the_interpreter_does(tmp_path):
    write_files(tmp_path, {"program.py": PROGRAM})
    result = forked("program.py", "--flag", cwd=tmp_path, check=False, WORD="given")
    assert (result.returncode, result.stderr) == (1, "a message\n")
    assert result.stdout == "__main__ ['--flag'] given ['program.py']\nat exit\n"


def end_rank_1(how):
    import torch.distributed as dist

    if dist.get_rank() == 1:
        if how == "raise":
            sys.exit("on purpose")
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


def test_a_pool_tells_a_rank_that_raised_from_one_that_was_killed():
    with contextlib.closing(forked_ranks(2)) as pool:
        with pytest.raises(RankError, match=r"(?s)Rank 1:.*on purpose"):
            pool.call(end_rank_1, "raise")
        with pytest.raises(RankDiedError) as caught:
            pool.call(end_rank_1, "kill")
    assert caught.value.statuses == [None, -signal.SIGKILL]
