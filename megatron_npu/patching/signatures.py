"""Fit our functions and our calls to the signatures of the installed release."""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def mismatch(theirs: Callable[..., Any], ours: Callable[..., Any]) -> str | None:
    """Say how the signatures disagree, or return None if ours can stand in for theirs."""
    their_signature, our_signature = inspect.signature(theirs), inspect.signature(ours)
    if _fits(list(their_signature.parameters.values()), list(our_signature.parameters.values())):
        return None
    return f"takes ({_names(their_signature)}) where we expect ({_names(our_signature)})"


def _fits(theirs: list[Parameter], ours: list[Parameter]) -> bool:
    their_order = [p.name for p in theirs if p.kind in _POSITIONAL]
    our_order = [p.name for p in ours if p.kind in _POSITIONAL]
    if any(a != b for a, b in zip(their_order, our_order, strict=False)):
        return False
    their_names = {p.name for p in theirs if p.kind not in _VARIADIC}
    our_names = {p.name for p in ours if p.kind not in _VARIADIC}
    required = {p.name for p in ours if p.kind not in _VARIADIC and p.default is p.empty}
    passes_the_rest_on = any(p.kind is Parameter.VAR_KEYWORD for p in ours)
    return required <= their_names and (passes_the_rest_on or their_names <= our_names)


def _names(signature: inspect.Signature) -> str:
    return ", ".join(signature.parameters)


@functools.lru_cache(maxsize=64)
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def taken_by(function: Callable[..., Any], **offered: Any) -> dict[str, Any]:
    """Those of the keywords that this release's function takes."""
    parameters = _parameters(function)
    return {name: value for name, value in offered.items() if name in parameters}
