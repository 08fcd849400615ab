"""Attention's settings in a TransformerConfig: the window, and how context parallelism talks."""

from typing import TYPE_CHECKING

from megatron_npu.errors import OptionError, Problems
from megatron_npu.settings.options.parsers import CONTEXT_PARALLEL_ALGOS

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig

_COMM_TYPES = ("p2p", "a2a", "all_gather", "a2a+p2p")


def check(config: "TransformerConfig") -> Problems:
    yield from _window(config)
    yield from _context_parallel(config)


def resolve(config: "TransformerConfig") -> None:
    """Give Megatron's fields the values of our other names for them."""
    if config.sliding_window is not None:
        config.window_size = (config.sliding_window, 0)
    if config.context_parallel_algo is not None:
        config.cp_comm_type = CONTEXT_PARALLEL_ALGOS[config.context_parallel_algo]


def _window(config: "TransformerConfig") -> Problems:
    if (size := config.window_size) is None:
        return
    if config.sliding_window is not None and tuple(size) != (config.sliding_window, 0):
        yield OptionError(
            f"sliding_window={config.sliding_window} contradicts window_size={size}. Set one."
        )
    elif len(size) != 2 or min(size) < -1:
        yield OptionError(
            f"window_size must be (keys before, keys after), with -1 for no limit, not {size}."
        )


def _context_parallel(config: "TransformerConfig") -> Problems:
    given = config.cp_comm_type if isinstance(config.cp_comm_type, list) else [config.cp_comm_type]
    try:
        named = {comm_type(name) for name in given}
    except OptionError as error:
        yield error
        return
    algo = config.context_parallel_algo
    # p2p is the command line's default.
    if algo is not None and named not in ({"p2p"}, {CONTEXT_PARALLEL_ALGOS[algo]}):
        yield OptionError(
            f"context_parallel_algo={algo} contradicts cp_comm_type={config.cp_comm_type}. Set one."
        )


def comm_type(name: str | None) -> str:
    """The one spelling of a `cp_comm_type`. Megatron's help has one without its underscore."""
    spelt = {None: "p2p", "allgather": "all_gather"}.get(name, name)
    if spelt not in _COMM_TYPES:
        raise OptionError(f"cp_comm_type must be one of {', '.join(_COMM_TYPES)}, not {name!r}.")
    return spelt
