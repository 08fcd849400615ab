"""The all-gather of parameters: limit it to the dense ones or to the experts', and wait for it.

With expert parallelism there is a distributed optimizer for each of the two kinds. Each asks DDP to
gather all its buckets, so every bucket would be gathered twice in a step.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar

from torch import Tensor, nn

from megatron_npu.patching import holding

_MARK = "waits_for_parameters"
_gathering: ContextVar[str | None] = ContextVar("gathering", default=None)


def only(kind: str | None) -> AbstractContextManager[None]:
    """Gather only the parameters of this kind inside the block. None adds no limit."""
    return holding(_gathering, kind or _gathering.get())


def kind_of(params: Iterable[Tensor]) -> str:
    """Return "dense" or "moe" for the parameters of a buffer, which are all of one kind."""
    return "dense" if getattr(next(iter(params), None), "allreduce", True) else "moe"


def is_wanted(params: Iterable[Tensor]) -> bool:
    """Whether the bucket group that holds these parameters is to be gathered now."""
    return _gathering.get() in (None, kind_of(params))


def marked(hook: Callable[..., None]) -> Callable[..., None]:
    """Mark DDP's hook that finishes the all-gather of a module's parameters."""
    vars(hook)[_MARK] = True
    return hook


def wait_for(module: nn.Module) -> None:
    """Have the current stream wait for all parameters of a module and of its parts.

    DDP waits as a part is called, and only on the stream of the first such call for each bucket.
    """
    for part in module.modules():
        for hook in part._forward_pre_hooks.values():
            if getattr(hook, _MARK, False):
                hook(part)
