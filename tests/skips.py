"""What a test may need, and in which runs it may be missing. Any other skip fails the test.

Whether a need is met is what we find. Whether it may be missing follows from what the run was asked
for, so a checkout or a package that was meant to be there cannot drop its tests in silence.
"""

import importlib.metadata
import os
from pathlib import Path

import pytest

import megatron_npu
from megatron_npu.releases import Releases

_ADAPTATION = megatron_npu.exec_adaptation()
_MEGATRON = _ADAPTATION.megatron_path.parent
_HAS_LEGACY = (_MEGATRON / "legacy/model").is_dir()
_ON_HARDWARE = _ADAPTATION.backend != "cpu" and not _ADAPTATION.emulated
_EXPECTED = set()

CHECKOUT = os.environ.get("MEGATRON_LM_PATH")
TOO_FEW_DEVICES = "needs more devices"
if _ON_HARDWARE:
    _EXPECTED.add(TOO_FEW_DEVICES)


def release_in(since=None, before=None):
    return _ADAPTATION.megatron_version in Releases(since, before)


def _need(reason, *, is_met, may_be_missing):
    if may_be_missing:
        _EXPECTED.add(reason)
    return pytest.mark.skipif(not is_met, reason=reason)


needs_training = _need(
    "before 0.17 megatron.training needs a checkout: run tox -e checkout-cpu",
    is_met=(_MEGATRON / "training").is_dir(),
    may_be_missing=not CHECKOUT and release_in(before="0.17"),
)
needs_no_training = _need(
    "megatron.training is installed",
    is_met=not (_MEGATRON / "training").is_dir(),
    may_be_missing=CHECKOUT or release_in(since="0.17"),
)
needs_checkout = _need(
    "NVIDIA's scripts need a checkout: run tox -e checkout-cpu with MEGATRON_LM_PATH set",
    is_met=CHECKOUT and _MEGATRON.is_relative_to(Path(CHECKOUT).resolve()),
    may_be_missing=not CHECKOUT,
)
needs_legacy = _need(
    "needs a checkout of 0.12 to 0.17: run tox -e checkout-cpu with MEGATRON_LM_PATH set",
    is_met=CHECKOUT and _HAS_LEGACY,
    may_be_missing=not CHECKOUT or release_in(since="0.18"),
)
needs_no_legacy = _need(
    "megatron.legacy is installed",
    is_met=not _HAS_LEGACY,
    may_be_missing=CHECKOUT and release_in(before="0.18"),
)
needs_emulator = _need(
    "tests the emulator itself",
    is_met=_ADAPTATION.emulated,
    may_be_missing=not _ADAPTATION.emulated,
)
needs_torch_npu = _need(
    "needs torch-npu installed",
    is_met=any(importlib.metadata.distributions(name="torch_npu")),
    # tox names the folder of its wheels wherever it installs one.
    may_be_missing="TORCH_NPU_WHEELS" not in os.environ,
)
needs_older_wheels = _need(
    "tox downloads the older wheels of torch-npu",
    is_met="TORCH_NPU_WHEELS" in os.environ,
    may_be_missing="TOX_ENV_NAME" not in os.environ,
)
needs_hosts = _need(
    "ms-swift and verl have an environment of their own: run tox -e hosts-npu",
    is_met=any(importlib.metadata.distributions(name="ms_swift")),
    may_be_missing=os.environ.get("TOX_ENV_NAME") != "hosts-npu",
)
not_on_cuda = _need(
    "on a GPU, CUDA and NCCL do this themselves",
    is_met=_ADAPTATION.backend != "cuda",
    may_be_missing=_ADAPTATION.backend == "cuda",
)


def fail_if_unexpected(report):
    """Turn the report of a skip that is not declared above, or of an xfail, into a failure's."""
    if not report.skipped:
        return report
    if hasattr(report, "wasxfail"):
        reason = f"xfail {report.wasxfail}"
        del report.wasxfail
    else:
        reason = report.longrepr[2].removeprefix("Skipped: ")
    if reason not in _EXPECTED:
        report.outcome = "failed"
        report.longrepr = f"Unexpected skip: {reason}. tests/skips.py lists the expected ones."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_unexpected((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_unexpected((yield))
