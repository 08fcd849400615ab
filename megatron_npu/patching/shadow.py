"""Change what one caller sees of an object, and leave it as it is for the rest."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class ModuleOverlay:
    """Stands in for a library's module in one namespace, with some of its names changed."""

    def __init__(self, module: object, **names: Any) -> None:
        vars(self).update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@contextmanager
def shadowing(instance: object, **attributes: Any) -> Iterator[None]:
    namespace = vars(instance)
    earlier = {name: namespace[name] for name in attributes if name in namespace}
    namespace.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del namespace[name]
        namespace.update(earlier)
