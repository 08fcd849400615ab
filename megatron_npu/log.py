"""Notices to the user: once each, on the first rank only."""

import functools
import logging
import os
import sys
from collections.abc import Sequence

logger = logging.getLogger("megatron_npu")
_SHOWN = 5


def is_first_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_initialized():
        return distributed.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"


def from_this_rank(message: str) -> None:
    """Past Megatron's log handler, which shows the first rank alone."""
    print(f"megatron_npu: {message}", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    # A warning, because that is the lowest level that shows when logging is not configured.
    if is_first_rank():
        logger.warning("megatron_npu: %s", message)


@functools.cache
def notice(message: str) -> None:
    """Warn only once in a process."""
    warn(message)


def first_few(names: Sequence[object]) -> str:
    """List up to five names, and count the rest."""
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(map(str, names[:_SHOWN])) + more


def size_text(size: float) -> str:
    """Format a number of bytes in GiB or MiB."""
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
