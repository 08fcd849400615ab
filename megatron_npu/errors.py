"""The errors we raise on purpose. Each message names the cause and the remedy."""

from collections.abc import Iterable, Iterator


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


# What a check yields. It raises nothing, so that one message can have all that is wrong.
Problems = Iterator[MegatronNpuError]


def raise_all(problems: Iterable[MegatronNpuError]) -> None:
    """Raise one error, of the first problem's type, with the messages of all."""
    errors = list(problems)
    if len(errors) == 1:
        raise errors[0]
    if errors:
        raise type(errors[0])("\n".join(map(str, errors)))
