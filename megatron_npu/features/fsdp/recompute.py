"""Recompute any module in backward, with the same dropout as in its forward pass."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from torch import nn
from torch.utils.checkpoint import checkpoint

from megatron_npu.features import micro_batch


def recompute(module: nn.Module) -> None:
    """Have a module recompute its activations. Unlike a wrapper, this keeps its place and name."""
    module.forward = functools.partial(_checkpointed, module.forward)


def _checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(
        micro_batch.remembering(lambda args, kwargs: forward(*args, **kwargs)),
        args,
        kwargs,
        use_reentrant=False,
        preserve_rng_state=False,  # torch knows nothing of Megatron's streams of random numbers
        context_fn=lambda: (nullcontext(), _replaying(_random_states())),
    )


def _random_states() -> tuple[Any, Any]:
    return torch.cuda.get_rng_state(), get_cuda_rng_tracker().get_states()


def _set_random_states(default: Any, tracked: Any) -> None:
    torch.cuda.set_rng_state(default)
    get_cuda_rng_tracker().set_states(tracked)


@contextmanager
def _replaying(states: tuple[Any, Any]) -> Iterator[None]:
    current = _random_states()
    _set_random_states(*states)
    try:
        yield
    finally:
        _set_random_states(*current)
