"""Find the objects that dotted targets name, and the namespaces that may alias them."""

import importlib
import importlib.util
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any
from unittest.mock import NonCallableMock


def is_megatron(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.startswith("megatron.")


def megatron_modules() -> list[ModuleType]:
    loaded = sys.modules.copy()
    return [loaded[name] for name in loaded if name.startswith("megatron.") and loaded[name]]


def belongs_to_megatron(value: object) -> bool:
    """Whether each alias of `value` means Megatron's object, and not None, say, or torch's Adam."""
    # Without Transformer Engine, Megatron's TE classes are mocks.
    return isinstance(value, NonCallableMock) or is_megatron(getattr(value, "__module__", None))


def package_of(target: str) -> str:
    """The part of Megatron that holds a target. megatron.legacy itself is a bare folder."""
    return ".".join(target.split(".")[: 3 if target.startswith("megatron.legacy.") else 2])


def is_installed(package: str) -> bool:
    """Whether a part of Megatron, such as megatron.training, is there."""
    try:
        spec = importlib.util.find_spec(package)
    except ModuleNotFoundError:  # nor is its parent
        return False
    return spec is not None and spec.origin is not None


def resolve(path: str) -> Any:
    """Return the module or class at a dotted path. Raise LookupError if there is none."""
    found: Any = importlib.import_module("megatron")
    for name in path.split(".")[1:]:
        # A submodule first: packages often export a function under their submodule's name.
        is_package = isinstance(found, ModuleType) and hasattr(found, "__path__")
        child = f"{found.__name__}.{name}"
        if is_package and (child in sys.modules or importlib.util.find_spec(child)):
            found = importlib.import_module(child)
        elif hasattr(found, name):
            found = getattr(found, name)
        else:
            raise LookupError(child)
    return found


def names_used_by(module: ModuleType) -> set[str]:
    """The globals and attributes that a module's code reads, sets or imports, on any branch."""
    code = SourceFileLoader(module.__name__, str(module.__file__)).get_code(module.__name__)
    assert code is not None
    return _names_in(code)


def _names_in(code: CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a function or a class
            names |= _names_in(constant)
    return names
