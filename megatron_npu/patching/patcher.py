"""Apply patches, and remember enough to take them back."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from megatron_npu.backends import Backend
from megatron_npu.errors import PatchError
from megatron_npu.patching import signatures, targets
from megatron_npu.patching.import_hook import ImportHook
from megatron_npu.patching.record import Action, Patch, Status
from megatron_npu.patching.signatures import unbound
from megatron_npu.releases import ALL, NEWEST, OLDEST, Releases, is_known

_MISSING = object()
_PACKAGE = Path(__file__).parents[1]


class Patcher:
    """Patches one Megatron release. Targets are dotted paths that start with `megatron.`.

    A part of Megatron that is not imported yet, such as megatron.training, is patched as it gets
    imported: that import configures the process's logging, which a library's host would not want.
    """

    def __init__(self, release: str, backend: Backend, script: dict[str, Any]) -> None:
        self.release = release
        self.backend = backend
        self.patches: list[Patch] = []
        self._scripts = [script, vars(sys.modules["__main__"])]
        self._waiting: dict[str, list[Callable[[], None]]] = {}
        self._journal = ExitStack()
        self._is_the_users = False

    def replace(self, target: str, value: Any, *, why: str, releases: Releases = ALL) -> None:
        """Put `value` in the place of an attribute that must exist."""

        def change() -> None:
            owner, name, original = self._find(target)
            if inspect.isfunction(unbound(original)):
                self._check_signature(target, unbound(original), value)
            elif inspect.isclass(original) and inspect.isclass(value):
                self._check_methods(target, original, value)
            self.swap(owner, name, _bound_like(original, value))

        self.apply(target, "replace", change, why=why, releases=releases)

    def wrap(
        self, target: str, wrapper: Callable[..., Any], *, why: str, releases: Releases = ALL
    ) -> None:
        """Send calls of a function or method to `wrapper(original, *args, **kwargs)`."""

        def change() -> None:
            owner, name, original = self._find(target)
            function = unbound(original)
            if inspect.isclass(function) or not callable(function):
                self._fail(f"{target} is no function or method, so it cannot be wrapped")
            self._check_signature(target, function, functools.partial(wrapper, function))
            self.swap(owner, name, _bound_like(original, wrapped(function, wrapper)))

        self.apply(target, "wrap", change, why=why, releases=releases)

    def add(
        self, target: str, values: Mapping[str, Any], *, why: str, releases: Releases = ALL
    ) -> None:
        """Give a module or a class new names, which it must not have."""

        def change() -> None:
            owner = self._resolve(target)
            for name, value in values.items():
                if hasattr(owner, name):
                    self._fail(f"{target}.{name} exists already")
                self.assign(owner, name, value)

        self.apply(target, "add", change, why=why, releases=releases)

    def supply(
        self,
        target: str,
        values: Mapping[str, Any],
        *,
        why: str,
        releases: Releases = ALL,
        if_used: Mapping[str, Any] | None = None,
    ) -> None:
        """Set names that a module leaves undefined or empty without some package, such as apex.

        The module's code must use each name of `values`, or else the patch would do nothing. Of
        `if_used`, it gets those that it uses.
        """

        def change() -> None:
            module = self._resolve(target)
            used = targets.names_used_by(module)
            if unused := sorted(values.keys() - used):
                self._fail(f"{target}.{unused[0]} does not exist")
            for name, value in {**values, **(if_used or {})}.items():
                if name in used:
                    self.swap(module, name, value)

        self.apply(target, "add", change, why=why, releases=releases)

    def rebind(self, target: str, value: Any, *, why: str, releases: Releases = ALL) -> None:
        """Set one attribute that must exist, as it is, and leave its aliases alone."""

        def change() -> None:
            owner, name, _ = self._find(target)
            self.assign(owner, name, value)

        self.apply(target, "replace", change, why=why, releases=releases)

    def add_module(self, target: str, *, why: str, releases: Releases = ALL) -> None:
        """Provide an empty module in the place of one that cannot be imported."""

        def change() -> None:
            if target not in sys.modules:
                package, _, name = target.rpartition(".")
                sys.modules[target] = ModuleType(target)
                self.on_undo(lambda: sys.modules.pop(target))
                self.assign(self._resolve(package), name, sys.modules[target])

        self.apply(target, "add", change, why=why, releases=releases)

    def apply(
        self,
        target: str,
        action: Action,
        change: Callable[[], None],
        *,
        why: str,
        releases: Releases = ALL,
    ) -> None:
        """Enter a patch in the record, and make the change if this Megatron needs it."""
        package = targets.package_of(target)
        status: Status = "applied"
        if not targets.is_installed(package):
            status, why = "absent", f"{why} ({package} is not installed)"
        elif self.release not in releases:
            status = "native"
        elif package == "megatron.core" or package in sys.modules:
            change()
        else:
            self._after_import(package, change)
        self.patches.append(Patch(target, action, releases, status, why, _caller()))

    @contextmanager
    def for_the_user(self, target: str, releases: Releases) -> Iterator[None]:
        """Go around a user's patch, which is checked at once and leaves nothing if it fails."""
        package = targets.package_of(target)
        if self.release in releases:
            if not (targets.is_megatron(target) and targets.is_installed(package)):
                raise PatchError(f"Cannot patch {target}: it is in no installed part of Megatron.")
            importlib.import_module(package)  # which applies our patches of it first
        self._is_the_users = True
        try:
            with self._all_or_nothing():
                yield
        finally:
            self._is_the_users = False

    def assign(self, owner: Any, name: str, value: Any) -> None:
        """Set one attribute until `undo`."""
        previous = vars(owner).get(name, _MISSING)
        setattr(owner, name, value)
        if previous is _MISSING:
            self.on_undo(lambda: delattr(owner, name))
        else:
            self.on_undo(lambda: setattr(owner, name, previous))

    def swap(self, owner: Any, name: str, value: Any) -> None:
        """Like `assign`, and the aliases of a module's function or class follow."""
        original = vars(owner).get(name)
        if not (isinstance(owner, ModuleType) and targets.belongs_to_megatron(original)):
            self.assign(owner, name, value)
            return
        # Undone last, this catches the modules that were imported while the patch was in force.
        self.on_undo(lambda: self._restore_late_imports(name, value, original))
        for namespace in self._namespaces():
            for alias in [key for key, bound in namespace.items() if bound is original]:
                namespace[alias] = value
                self.on_undo(functools.partial(namespace.__setitem__, alias, original))

    def install(self, hook: ImportHook) -> None:
        """Keep an import hook in force until `undo`."""
        hook.install()
        self.on_undo(hook.remove)

    def on_undo(self, callback: Callable[[], object]) -> None:
        self._journal.callback(callback)

    def undo(self) -> None:
        """Take every change back, the latest first."""
        self._journal.close()

    def _after_import(self, package: str, change: Callable[[], None]) -> None:
        if package not in self._waiting:
            self._waiting[package] = []
            self.install(ImportHook(package.__eq__, functools.partial(self._importing, package)))
        self._waiting[package].append(change)

    @contextmanager
    def _importing(self, package: str) -> Iterator[None]:
        yield
        with self._all_or_nothing():  # the package's import fails with its patches
            for change in self._waiting[package]:
                change()

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        earlier, self._journal = self._journal, ExitStack()
        try:
            yield
        except BaseException:
            self.undo()
            raise
        finally:
            earlier.push(self._journal)
            self._journal = earlier

    def _namespaces(self) -> list[dict[str, Any]]:
        return [*map(vars, targets.megatron_modules()), *self._scripts]

    def _restore_late_imports(self, name: str, value: Any, original: Any) -> None:
        for namespace in self._namespaces():
            if namespace.get(name, _MISSING) is value:
                namespace[name] = original

    def _resolve(self, path: str) -> Any:
        try:
            return targets.resolve(path)
        except LookupError as error:
            self._fail(f"{error} does not exist")

    def _find(self, target: str) -> tuple[Any, str, Any]:
        path, _, name = target.rpartition(".")
        owner = self._resolve(path)
        original = inspect.getattr_static(owner, name, _MISSING)
        if original is _MISSING:
            self._fail(f"{target} does not exist")
        return owner, name, original

    def _check_signature(self, target: str, theirs: Any, ours: Any) -> None:
        if difference := signatures.mismatch(theirs, ours):
            self._fail(f"{target} {difference}")

    def _check_methods(self, target: str, theirs: type, ours: type) -> None:
        if complaints := list(signatures.mismatched_methods(theirs, ours, self.release)):
            self._fail("; ".join(f"{target}.{complaint}" for complaint in complaints))

    def _fail(self, problem: str) -> NoReturn:
        if self._is_the_users:
            remedy = "Correct your patch, or limit it to other releases with since= or before=."
        elif is_known(self.release):
            remedy = "This copy differs from NVIDIA's release; use an unmodified one."
        else:
            remedy = f"Use a release from {OLDEST} to {NEWEST}, or upgrade megatron_npu."
        raise PatchError(f"Cannot adapt Megatron {self.release}: {problem}. {remedy}") from None


def wrapped(function: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """A function that looks like `function` and calls `wrapper(function, ...)`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    return call


def _caller() -> str:
    """The file and the line that asked for a patch. One of ours is named from the package down."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "megatron_npu.adaptor"):
        frame = frame.f_back
    path = Path(frame.f_code.co_filename)
    if path.is_relative_to(_PACKAGE):
        path = path.relative_to(_PACKAGE.parent)
    return f"{path}:{frame.f_lineno}"


def _bound_like(original: Any, function: Any) -> Any:
    is_descriptor = isinstance(original, staticmethod | classmethod)
    return type(original)(function) if is_descriptor else function
