"""The errors we raise on purpose. Each message names the cause and the remedy."""

from collections.abc import Callable
from typing import Any


class MegatronNpuError(Exception):
    """Base class. Our commands print these as one message, with no traceback."""


class SetupError(MegatronNpuError, RuntimeError):
    """The installed packages, the devices or the tools do not fit."""


class PatchError(MegatronNpuError, RuntimeError):
    """Megatron does not look as a patch expects."""


class OptionError(MegatronNpuError, ValueError):
    """An option, argument or input is unknown or invalid."""


class UnsupportedError(MegatronNpuError, ValueError):
    """A feature was asked for that we can neither honour nor safely ignore."""


class CheckpointError(MegatronNpuError, ValueError):
    """A checkpoint does not fit the model or the optimizer that is to load it."""


class DataError(MegatronNpuError, ValueError):
    """A corpus, a dataset or its cached indices are broken, or do not fit the model."""


def check_all(*checks: tuple[Callable[[Any], None], Any]) -> None:
    """Run each check on its settings, so that one message has all that is wrong."""
    errors = []
    for check, settings in checks:
        try:
            check(settings)
        except MegatronNpuError as error:
            errors.append(error)
    if len(errors) == 1:
        raise errors[0]
    if errors:
        raise type(errors[0])("\n".join(map(str, errors)))
