"""Answer a bridge's unguarded imports of packages that exist only for CUDA.

Each module of a bridge gets an `__import__` of its own. So `sys.modules` and `find_spec` never
learn of a stand-in, and PEFT, accelerate and vLLM go on finding none of these packages.
"""

import ast
import builtins
import contextlib
import functools
import importlib.util
import linecache
import sys
from collections.abc import Mapping, Sequence
from types import FrameType, ModuleType
from typing import Any, NoReturn

from megatron_npu.errors import UnsupportedError
from megatron_npu.stubs.imports import NoTriton


def _without_fp8(enabled: bool = True, **settings: Any) -> contextlib.AbstractContextManager[None]:
    if enabled:
        raise UnsupportedError("Atlas A2 and A3 have no fp8. Train in bf16.")
    return contextlib.nullcontext()


# The calls that have a true answer without the package.
_ANSWERS = {
    "transformer_engine.pytorch.fp8_autocast": _without_fp8,
    "transformer_engine.pytorch.fp8_model_init": _without_fp8,
    "modelopt.torch.quantization.utils.is_quantized": lambda model: False,
}


class _Absent(type):
    """Stands for a module or a class. It can be a base or an annotation, and raises if called."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__") or "_path" not in vars(cls):  # as in a bridge's own subclass
            raise AttributeError(name)
        return _absent(f"{cls._path}.{name}")

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"This feature of the host calls {cls._path}, which NPUs lack. Turn it off."
        )


@functools.cache
def _absent(path: str) -> Any:
    return _ANSWERS.get(path) or _Absent(path.rpartition(".")[2], (), {"_path": path})


def answer_imports_of(module: ModuleType) -> None:
    """Call this before the module's body runs."""
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}


def _import(
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> Any:
    package = "" if level else name.partition(".")[0]
    if not _is_lacking(package):
        return builtins.__import__(name, globals, locals, fromlist or (), level)
    if _is_guarded(sys._getframe(1)):
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    return NoTriton() if package == "triton" else _absent(name if fromlist else package)


def _is_lacking(package: str) -> bool:
    """Our layers have taken Transformer Engine's place, so a bridge gets no installed one."""
    if package in ("triton", "modelopt"):
        return importlib.util.find_spec(package) is None
    return package in ("transformer_engine", "transformer_engine_torch")


def _is_guarded(importer: FrameType) -> bool:
    """Whether an import stands in a `try`, so that the bridge has a fallback of its own."""
    tree = ast.parse("".join(linecache.getlines(importer.f_code.co_filename)))
    tries = (node for node in ast.walk(tree) if isinstance(node, ast.Try) and node.handlers)
    return any(node.lineno <= importer.f_lineno < node.handlers[0].lineno for node in tries)
