"""Supply what newer Megatron takes from Python 3.12's standard library, on 3.10 and 3.11."""

import sys
import typing
import warnings
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import typing_extensions

from megatron_npu.patching import ModuleOverlay

# Python 3.10 has this, but it cannot be generic.
_TOO_OLD = {"NamedTuple": typing_extensions.NamedTuple} if sys.version_info < (3, 11) else {}
# These pass `skip_file_prefixes` to warnings.warn.
_SKIP_FILES = (
    "megatron.core.process_groups_config",
    "megatron.core.models.common.language_module.language_module",
)


def _warn(
    message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any
) -> None:
    """Accept 3.12's `skip_file_prefixes`, which only picks the line that is blamed."""
    kwargs.pop("skip_file_prefixes", None)
    warnings.warn(message, category, stacklevel + 1, *args, **kwargs)


def backport(importer: str, module: str, names: Sequence[str]) -> Any:
    """Return a stand-in if this Python's `module` is too old for an import statement, else None."""
    if module == "typing" and any(not hasattr(typing, n) or n in _TOO_OLD for n in names):
        return SimpleNamespace(**{**vars(typing_extensions), **vars(typing), **_TOO_OLD})
    if module == "warnings" and importer in _SKIP_FILES and sys.version_info < (3, 12):
        return ModuleOverlay(warnings, warn=_warn)
    return None
