"""Run the bodies of chosen modules inside a context manager, whenever they get imported."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

Context = Callable[[], AbstractContextManager[None]]


class _Loader(SourceFileLoader):
    def __init__(self, loader: SourceFileLoader, context: Context) -> None:
        super().__init__(loader.name, loader.path)
        self._inner = loader  # it may be another hook's
        self._context = context

    def exec_module(self, module: ModuleType) -> None:
        with self._context():
            self._inner.exec_module(module)


class ImportHook:
    """A finder that finds nothing itself, so `find_spec` answers as it did before."""

    def __init__(self, matches: Callable[[str], bool], context: Context = nullcontext) -> None:
        self._matches = matches
        self._context = context

    def context_of(self, name: str) -> Context:
        """Return what goes around the body of this module."""
        return self._context

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not self._matches(name):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                if isinstance(spec.loader, SourceFileLoader):
                    spec.loader = _Loader(spec.loader, self.context_of(name))
                return spec
        return None
