"""Megatron's C++ helper for datasets, which is built only where it is missing."""

import importlib
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from megatron.core import datasets

from megatron_npu.errors import SetupError
from megatron_npu.patching import Patcher


def compile_helpers() -> None:
    """Build the helper for this Python, unless it can be imported.

    Wheels ship it prebuilt and have no Makefile, so only a checkout ever builds it.
    """
    importlib.invalidate_caches()  # another rank may just have built it
    if importlib.util.find_spec("megatron.core.datasets.helpers_cpp") is not None:
        return
    folder = Path(datasets.__file__).parent
    problem = f"Megatron's dataset helper in {folder} is not built for this Python"
    if not (shutil.which("make") and importlib.util.find_spec("pybind11")):
        raise SetupError(f"{problem}. That needs make, a C++ compiler and `pip install pybind11`.")
    # The Makefile would ask whichever python3 and python3-config are first on the PATH.
    includes = subprocess.check_output([sys.executable, "-m", "pybind11", "--includes"], text=True)
    partial = f"helpers_cpp.{os.getpid()}.partial"
    make = ["make", "-C", str(folder), f"CPPFLAGS={includes.strip()}", f"OUT={partial}"]
    result = subprocess.run(make, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SetupError(f"{problem}, and building it failed:\n{result.stderr[-2000:]}")
    (folder / partial).replace(folder / f"helpers_cpp{sysconfig.get_config_var('EXT_SUFFIX')}")
    importlib.invalidate_caches()


def patch(patcher: Patcher) -> None:
    patcher.replace(
        "megatron.core.datasets.utils.compile_helpers",
        compile_helpers,
        why="Build the dataset helper only in a checkout that lacks it",
    )
