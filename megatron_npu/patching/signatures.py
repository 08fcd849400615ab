"""Check that our functions and classes can stand in for those of the installed release."""

import inspect
from collections.abc import Callable, Iterator
from inspect import Parameter
from typing import Any, TypeVar

from megatron_npu.patching.targets import belongs_to_megatron
from megatron_npu.releases import ALL, Releases

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
Method = TypeVar("Method", bound=Callable[..., Any])


def overrides(releases: Releases = ALL) -> Callable[[Method], Method]:
    """Mark a method that takes the place of Megatron's method of that name, in these releases.

    If Megatron renamed an unmarked method, it would run its own in silence.
    """

    def mark(method: Method) -> Method:
        vars(method)["overridden_releases"] = releases
        return method

    return mark


def mismatch(theirs: Callable[..., Any], ours: Callable[..., Any]) -> str | None:
    """Say how the signatures disagree, or return None if ours can stand in for theirs."""
    their_signature, our_signature = inspect.signature(theirs), inspect.signature(ours)
    if _fits(list(their_signature.parameters.values()), list(our_signature.parameters.values())):
        return None
    return f"takes ({_names(their_signature)}) where we expect ({_names(our_signature)})"


def mismatched_methods(theirs: type, ours: type, release: str) -> Iterator[str]:
    """Yield a complaint for each method of our class that cannot stand in for Megatron's."""
    for name, method in _methods_from(ours, is_megatrons=False).items():
        their_method = _methods_from(theirs, is_megatrons=True).get(name)
        marked_for = getattr(method, "overridden_releases", None)
        if their_method is not None:
            if difference := mismatch(their_method, method):
                yield f"{name} {difference}"
        elif marked_for is not None and release in marked_for:
            yield f"{name} does not exist"


def _methods_from(cls: type, is_megatrons: bool) -> dict[str, Callable[..., Any]]:
    """The methods that a class has from Megatron, or else from us. PyTorch's are neither's."""
    methods: dict[str, Callable[..., Any]] = {}
    for base in reversed(cls.__mro__):
        is_foreign = base.__module__.partition(".")[0] in ("torch", "builtins", "abc")
        if not is_foreign and belongs_to_megatron(base) == is_megatrons:
            for name, attribute in vars(base).items():
                if inspect.isfunction(function := unbound(attribute)):
                    methods[name] = function
    return methods


def unbound(attribute: Any) -> Any:
    """The function inside a static method or a class method, or else the attribute itself."""
    return attribute.__func__ if isinstance(attribute, staticmethod | classmethod) else attribute


def _fits(theirs: list[Parameter], ours: list[Parameter]) -> bool:
    their_order = [p.name for p in theirs if p.kind in _POSITIONAL]
    our_order = [p.name for p in ours if p.kind in _POSITIONAL]
    if any(a != b for a, b in zip(their_order, our_order, strict=False)):
        return False
    our_kinds = {p.kind for p in ours}
    our_keywords = {p.name for p in ours if p.kind is Parameter.KEYWORD_ONLY}
    if Parameter.VAR_POSITIONAL in our_kinds and our_keywords.intersection(their_order):
        return False  # passed by position, it would slip by in our *args
    their_names = {p.name for p in theirs if p.kind not in _VARIADIC}
    our_names = {p.name for p in ours if p.kind not in _VARIADIC}
    required = {p.name for p in ours if p.kind not in _VARIADIC and p.default is p.empty}
    passes_the_rest_on = Parameter.VAR_KEYWORD in our_kinds
    they_take_anything = {p.kind for p in theirs} >= set(_VARIADIC)  # as a decorator's wrapper does
    we_get_ours = they_take_anything or required <= their_names
    return we_get_ours and (passes_the_rest_on or their_names <= our_names)


def _names(signature: inspect.Signature) -> str:
    return ", ".join(signature.parameters)
