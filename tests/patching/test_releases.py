"""The patch contract with the installed release, and what happens with one that we do not know."""

import importlib
import json
import re
import shutil

import pytest

from megatron_npu.releases import NEWEST, OLDEST
from tests.harness.forkserver import ROOT
from tests.support import ADAPTATION, before_python_path, command_line, forked, python

pytestmark = pytest.mark.host


@pytest.mark.smoke
def test_every_patch_finds_its_target():
    has_training = (ADAPTATION.megatron_path.parent / "training").is_dir()
    if has_training:
        importlib.import_module("megatron.training")  # its patches are checked now
    if (ADAPTATION.megatron_path.parent / "legacy/model").is_dir():
        importlib.import_module("megatron.legacy.model")
    for patch in ADAPTATION.patches:
        part = patch.target.split(".")[1]
        is_absent = not (ADAPTATION.megatron_path.parent / part).is_dir()
        assert patch.status in (["absent"] if is_absent else ["applied", "native"])


def test_every_patch_is_for_a_known_release_and_names_its_line():
    """The contract above runs on each release, so no target escapes it."""
    first, last = (int(version.split(".")[1]) for version in (OLDEST, NEWEST))
    for patch in ADAPTATION.patches:
        assert any(f"0.{minor}" in patch.releases for minor in range(first, last + 1))
        path, line = patch.source.split(":")
        assert "patcher." in (ROOT / path).read_text().splitlines()[int(line) - 1]


def test_no_wrapper_picks_an_argument_out_of_its_args_by_position():
    """It names the argument as a parameter, and then the patcher checks its place."""
    for mirror in ("core", "training"):
        for path in (ROOT / "megatron_npu" / mirror).rglob("*.py"):
            assert not re.search(r"\b(args|rest)\[", path.read_text()), path


def test_patches_lists_every_patch_with_its_status():
    patches = json.loads(forked("-m", "megatron_npu", "patches", "--json").stdout)
    assert [patch["target"] for patch in patches] == [patch.target for patch in ADAPTATION.patches]
    assert [patch["status"] for patch in patches] == [patch.status for patch in ADAPTATION.patches]
    for patch in patches:
        assert patch["reason"]
        assert patch["target"] in ADAPTATION.report()


@pytest.fixture
def future(tmp_path):
    """A copy of the installed Megatron that calls itself 0.99."""
    shutil.copytree(ADAPTATION.megatron_path, tmp_path / "megatron/core")
    (tmp_path / "megatron/__init__.py").touch()
    with (tmp_path / "megatron/core/package_info.py").open("a") as file:
        file.write("\n__version__ = '0.99.0'\n")
    return tmp_path


@pytest.mark.releases(since="0.21", reason="a newer release starts from the newest")
def test_a_newer_release_is_tried_with_a_warning(future):
    result = command_line("patches", PYTHONPATH=before_python_path(future))
    assert "Megatron 0.99.0 is newer than 0.21" in result.stderr
    assert "applied" in result.stdout


@pytest.mark.releases(since="0.21", reason="a newer release starts from the newest")
def test_a_moved_target_fails_clearly_and_leaves_no_patch_behind(future):
    with (future / "megatron/core/datasets/utils.py").open("a") as file:
        file.write("\ndel compile_helpers\n")
    source = """
        import sys, megatron_npu
        try:
            megatron_npu.exec_adaptation()
        except megatron_npu.MegatronNpuError as error:
            print(error)
        from megatron.core.tensor_parallel.random import _set_cuda_rng_state
        hooks = [finder for finder in sys.meta_path if "megatron_npu.patching" in repr(finder)]
        print(_set_cuda_rng_state.__module__, hooks)
    """
    message, state = python(source, PYTHONPATH=before_python_path(future)).stdout.splitlines()[-2:]
    assert "megatron.core.datasets.utils.compile_helpers does not exist" in message
    assert "upgrade megatron_npu" in message
    assert state == "megatron.core.tensor_parallel.random []"
