"""Limit an all-gather of parameters to the dense ones or to the experts'.

With expert parallelism there is a distributed optimizer for each of the two kinds. Each asks DDP to
gather all its buckets, so every bucket would be gathered twice in a step.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

_gathering: ContextVar[str | None] = ContextVar("gathering", default=None)


@contextmanager
def only(kind: str | None) -> Iterator[None]:
    """Gather only the parameters of this kind inside the block. None adds no limit."""
    token = _gathering.set(kind or _gathering.get())
    try:
        yield
    finally:
        _gathering.reset(token)


def kind_of(params: Iterable[Tensor]) -> str:
    """Return "dense" or "moe" for the parameters of a buffer, which are all of one kind."""
    return "dense" if getattr(next(iter(params), None), "allreduce", True) else "moe"


def is_wanted(params: Iterable[Tensor]) -> bool:
    """Whether the bucket group that holds these parameters is to be gathered now."""
    return _gathering.get() in (None, kind_of(params))
