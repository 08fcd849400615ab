"""Build the C++ dataset helper only where it is missing: wheels ship it, and no Makefile."""

import importlib
import importlib.util
from collections.abc import Callable

from megatron_npu.errors import SetupError
from megatron_npu.patching import Patcher

_HELPER = "megatron.core.datasets.helpers_cpp"


def compile_helpers(original: Callable[[], None]) -> None:
    importlib.invalidate_caches()  # another rank may just have built it
    if importlib.util.find_spec(_HELPER) is not None:
        return
    if importlib.util.find_spec("pybind11") is None:
        raise SetupError(
            "This Megatron checkout has not built its dataset helper yet. That needs make, a C++ "
            "compiler and `pip install pybind11`."
        )
    original()
    importlib.invalidate_caches()


def patch_datasets(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.datasets.utils.compile_helpers",
        compile_helpers,
        why="Build the dataset helper only in a checkout that lacks it",
    )
