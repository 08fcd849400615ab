"""The overlay's options: their defaults in this process, and their values in a config."""

import difflib
from collections.abc import Mapping
from typing import Any

from megatron_npu.errors import OptionError
from megatron_npu.options.declarations import OPTIONS

_defaults: dict[str, Any] = {}

# The option that switches a fused operator off, for those that have one.
_SWITCHES = {
    "rms_norm": "use_fused_rmsnorm",
    "swiglu": "use_fused_swiglu",
    "rotary": "use_fused_rotary_pos_emb",
}


def checked(values: Mapping[str, Any]) -> dict[str, Any]:
    for name in values:
        if name not in OPTIONS:
            close = difflib.get_close_matches(str(name), OPTIONS, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"There are: {', '.join(OPTIONS)}."
            raise OptionError(f"Unknown option {name!r}. {hint}")
    return {name: OPTIONS[name].check(given) for name, given in values.items()}


def set_defaults(values: Mapping[str, Any]) -> None:
    _defaults.update(values)


def reset_defaults() -> None:
    _defaults.clear()


def default(name: str) -> Any:
    return _defaults.get(name, OPTIONS[name].default)


def value(settings: object, name: str) -> Any:
    """Read an option from a config or from parsed arguments, which may predate the adaptation."""
    return getattr(settings, name, default(name))


def fuses(settings: object, operator: str) -> bool:
    """Whether these settings allow an operator's fused form."""
    switch = _SWITCHES.get(operator)
    switched_on = switch is None or value(settings, switch)
    return switched_on and value(settings, "optimization_level") >= 1
