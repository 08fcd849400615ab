"""The overlay's options: their defaults in this process, and their values in a config."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from megatron_npu.errors import OptionError
from megatron_npu.ops.registry import OPERATORS
from megatron_npu.settings.options.declarations import OPTIONS
from megatron_npu.settings.options.sections import suggestion

CONFIG_OPTIONS = {name: option for name, option in OPTIONS.items() if option.in_config}
MODEL_OPTIONS = {name: option for name, option in OPTIONS.items() if option.defines_model}

_defaults: dict[str, Any] = {}


def checked(values: Mapping[str, Any]) -> dict[str, Any]:
    for name in values:
        if name not in OPTIONS:
            raise OptionError(f"Unknown option {name!r}. {suggestion(name, OPTIONS)}")
    return {name: OPTIONS[name].check(given) for name, given in values.items()}


def set_defaults(values: Mapping[str, Any]) -> None:
    _defaults.update(values)


def reset_defaults() -> None:
    _defaults.clear()


def default(name: str) -> Any:
    option = OPTIONS[name]
    if name not in _defaults and option.variable and (text := os.environ.get(option.variable)):
        try:
            return option.check(text)
        except OptionError as error:
            raise OptionError(f"Correct {option.variable}: {error}") from None
    return _defaults.get(name, option.default)


def value(settings: object, name: str) -> Any:
    """Read an option from a config or from parsed arguments, which may predate the adaptation."""
    return getattr(settings, name) if hasattr(settings, name) else default(name)


def get(settings: object, name: str) -> Any:
    """Read an option of ours, or a setting of Megatron's: None if this release lacks it."""
    return value(settings, name) if name in OPTIONS else getattr(settings, name, None)


def parsed_arguments() -> Any:
    """Megatron's command line, or None in a process that uses it as a library."""
    return getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)


def fuses(settings: object, operator: str) -> bool:
    """Whether these settings allow an operator's fused form."""
    return switched_off_by(settings, operator) is None


def switched_off_by(settings: object, operator: str) -> str | None:
    """Return the name of the option that turns a fused operator off, or None if it is on."""
    own_option = OPERATORS[operator].option
    if value(settings, "optimization_level") == 0:
        return "optimization_level"
    if operator in (value(settings, "disable_ops") or ()):
        return "disable_ops"
    if own_option is not None and not value(settings, own_option):
        return own_option
    return None
