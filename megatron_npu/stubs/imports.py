"""Let Megatron import anywhere, by answering its import statements and nobody else's.

While the body of a Megatron module runs, `__import__` is ours. It looks at who is asking, so
`sys.modules` and `find_spec` never learn of a stand-in.
"""

import builtins
import importlib
import importlib.util
import linecache
import logging
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

from megatron_npu.errors import MegatronNpuError, UnsupportedError
from megatron_npu.patching import Patcher
from megatron_npu.patching.import_hook import ImportHook
from megatron_npu.patching.targets import is_megatron
from megatron_npu.stubs.python import backport

# We stand in for these, so a copy that is installed, broken or not, must stay out of Megatron.
_REPLACED = {"transformer_engine", "transformer_engine_torch", "apex", "amp_C"}
# Megatron's kernels for these are written for CUDA.
_CUDA_ONLY = {"triton", "flash_attn", "flash_attn_3", "fused_weight_gradient_mlp_cuda"}
# Megatron's Muon is in this package of NVIDIA's, which needs Python 3.12 and triton only to import.
_MUON = "emerging_optimizers"


class _HiddenError(ModuleNotFoundError, MegatronNpuError):
    """Megatron catches this where the package is optional. Elsewhere it is our message."""


class NoTriton:
    """Lets kernels be defined, and raises when one is launched."""

    __version__ = "3.0.0"  # kernels choose their dialect by it

    def __getattr__(self, name: str) -> "NoTriton":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "NoTriton":
        return self

    def __getitem__(self, grid: object) -> NoReturn:
        raise UnsupportedError(
            "This Megatron feature launches a Triton kernel, which needs the cuda backend with "
            "triton installed. Turn the feature off."
        )


def _is_gated(module: str) -> bool:
    return is_megatron(module) or module.partition(".")[0] == _MUON


def _as_installed(module: str) -> str:
    """Megatron 0.21 imports SOAP beside Muon, by a name that no published release has yet."""
    if module == f"{_MUON}.legacy_soap" and importlib.util.find_spec(module) is None:
        return f"{_MUON}.soap"
    return module


def _is_unguarded(importer: FrameType) -> bool:
    """Whether the import statement stands outside any `try`, so that Megatron has no fallback."""
    name = importer.f_globals["__name__"]
    if name.startswith("megatron.core.inference.") and not name.endswith("triton.tensor_ops"):
        return False  # here the `try` is around the import of the whole module
    return not linecache.getline(importer.f_code.co_filename, importer.f_lineno).startswith(" ")


@contextmanager
def _keeping_the_root_logger() -> Iterator[None]:
    """Muon's package logs through absl as it is imported, which gives the root logger a handler."""
    handlers = list(logging.root.handlers)
    try:
        yield
    finally:
        logging.root.handlers[:] = handlers


class _Gate:
    def __init__(self, hidden: set[str]) -> None:
        self._hidden = hidden
        self._lock = threading.Lock()
        self._depth = 0

    @contextmanager
    def closed(self) -> Iterator[None]:
        with self._lock:
            if self._depth == 0:
                self._real_import = builtins.__import__
                builtins.__import__ = self._import
            self._depth += 1
        try:
            yield
        finally:
            with self._lock:
                self._depth -= 1
                if self._depth == 0:
                    builtins.__import__ = self._real_import

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        importer = (globals or {}).get("__name__", "")
        if level == 0 and _is_gated(importer):
            name = _as_installed(name)
            package = name.partition(".")[0]
            if package in self._hidden:
                if package == "triton" and _is_unguarded(sys._getframe(1)):
                    return NoTriton()
                raise _HiddenError(
                    f"{importer} needs {package}, which megatron_npu keeps out of Megatron.",
                    name=name,
                )
            if (newer := backport(importer, name, fromlist or ())) is not None:
                return newer
        if _MUON in name.split("."):  # the package, or Megatron's module of the same name
            with _keeping_the_root_logger():
                return self._real_import(name, globals, locals, fromlist, level)
        return self._real_import(name, globals, locals, fromlist, level)


def import_megatron(patcher: Patcher) -> None:
    """Import megatron.core, and keep answering for the modules that get imported later."""
    hidden = _REPLACED | {
        package
        for package in _CUDA_ONLY
        if patcher.backend.name != "cuda" or importlib.util.find_spec(package) is None
    }
    patcher.apply(
        "megatron.core",
        "wrap",
        lambda: patcher.install(ImportHook(_is_gated, _Gate(hidden).closed)),
        why="Import without apex, Transformer Engine or triton, and on Python 3.10 and 3.11",
    )
    # Megatron announces fallbacks that our patches are about to replace.
    warnings.filterwarnings(
        "ignore", ".*(Apex|Transformer Engine).* not installed", module="megatron"
    )
    importlib.import_module("megatron.core")
