"""Change what one caller sees of an object, and leave it as it is for the rest."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

Value = TypeVar("Value")


class ModuleOverlay:
    """Stands in for a library's module in one namespace, with some of its names changed."""

    def __init__(self, module: object, **names: Any) -> None:
        vars(self).update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@contextmanager
def overriding(mapping: MutableMapping[str, Any], values: Mapping[str, Any]) -> Iterator[None]:
    earlier = {name: mapping[name] for name in values if name in mapping}
    mapping.update(values)
    try:
        yield
    finally:
        for name in values.keys() - earlier.keys():
            del mapping[name]
        mapping.update(earlier)


def shadowing(instance: object, **attributes: Any) -> AbstractContextManager[None]:
    return overriding(vars(instance), attributes)


@contextmanager
def holding(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    """Give a context variable a value inside the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
