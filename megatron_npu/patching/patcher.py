"""Apply patches, and remember enough to take them back."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any, NoReturn

from megatron_npu.backends import Backend
from megatron_npu.errors import PatchError
from megatron_npu.patching import signatures, targets
from megatron_npu.patching.record import Action, Patch, Status
from megatron_npu.releases import ALL, NEWEST, OLDEST, Releases, is_known

_MISSING = object()


class Patcher:
    """Patches one Megatron release. Targets are dotted paths that start with `megatron.`."""

    def __init__(self, release: str, backend: Backend, script: dict[str, Any]) -> None:
        self.release = release
        self.backend = backend
        self.patches: list[Patch] = []
        self._scripts = [script, vars(sys.modules["__main__"])]
        self._why_absent = functools.cache(targets.why_absent)
        self._journal = ExitStack()

    def replace(self, target: str, value: Any, *, why: str, releases: Releases = ALL) -> None:
        """Put `value` in the place of an attribute that must exist."""
        if self.record(target, "replace", why=why, releases=releases):
            owner, name, original = self._find(target)
            if inspect.isfunction(_unbound(original)):
                self._check_signature(target, _unbound(original), value)
            self.swap(owner, name, _bound_like(original, value))

    def wrap(
        self, target: str, wrapper: Callable[..., Any], *, why: str, releases: Releases = ALL
    ) -> None:
        """Send calls of a function or method to `wrapper(original, *args, **kwargs)`."""
        if self.record(target, "wrap", why=why, releases=releases):
            owner, name, original = self._find(target)
            function = _unbound(original)
            self._check_signature(target, function, functools.partial(wrapper, function))
            self.swap(owner, name, _bound_like(original, wrapped(function, wrapper)))

    def add(
        self, target: str, values: Mapping[str, Any], *, why: str, releases: Releases = ALL
    ) -> None:
        """Give a module or class names that it lacks, or leaves empty without some package."""
        if self.record(target, "add", why=why, releases=releases):
            owner = self._resolve(target)
            for name, value in values.items():
                self.swap(owner, name, value)

    def add_module(self, target: str, *, why: str, releases: Releases = ALL) -> None:
        """Provide an empty module in the place of one that cannot be imported."""
        if self.record(target, "add", why=why, releases=releases) and target not in sys.modules:
            package, _, name = target.rpartition(".")
            sys.modules[target] = ModuleType(target)
            self.on_undo(lambda: sys.modules.pop(target))
            self.assign(self._resolve(package), name, sys.modules[target])

    def record(self, target: str, action: Action, *, why: str, releases: Releases = ALL) -> bool:
        """Enter a patch in the record, and say whether it is to be applied here."""
        package = ".".join(target.split(".")[:2])
        status: Status = "applied"
        if package != "megatron.core" and (absence := self._why_absent(package)):
            status, why = "absent", f"{why} ({absence})"
        elif self.release not in releases:
            status = "native"
        self.patches.append(Patch(target, action, releases, status, why))
        return status == "applied"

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

    def on_undo(self, callback: Callable[[], object]) -> None:
        self._journal.callback(callback)

    def undo(self) -> None:
        self._journal.close()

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

    def _fail(self, problem: str) -> NoReturn:
        if is_known(self.release):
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


def _unbound(attribute: Any) -> Any:
    return attribute.__func__ if isinstance(attribute, staticmethod | classmethod) else attribute


def _bound_like(original: Any, function: Any) -> Any:
    is_descriptor = isinstance(original, staticmethod | classmethod)
    return type(original)(function) if is_descriptor else function
