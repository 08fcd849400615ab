"""Change one object for the length of a call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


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
