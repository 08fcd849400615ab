"""Weigh a micro-batch's losses as one rank would, in any parallel layout and under any script.

Without `calculate_per_token_loss`, a micro-batch's loss is the mean over its unmasked tokens.
Megatron takes that mean on each context-parallel (CP) rank, which is another number if a mask falls
unevenly on the ranks, as a conversation's does. Older releases also divide by zero tokens.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor

from megatron_npu import compat
from megatron_npu.patching import holding

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig

_is_a_mean = ContextVar("is_a_mean", default=False)


@contextmanager
def corrected(
    forward_step: Callable[..., Any], config: "TransformerConfig"
) -> Iterator[Callable[..., Any]]:
    """Go around one forward step of a schedule, and yield the script's function to call in it."""
    if config.calculate_per_token_loss:
        yield forward_step
        return
    with holding(_is_a_mean, True):
        yield functools.partial(_with_mean_loss, forward_step)
    is_unscaled = not compat.SCHEDULE_SCALES_ROUTER_LOSSES_FOR_CP and _context_ranks() > 1
    if is_unscaled and getattr(config, "num_moe_experts", None):
        scale = MoEAuxLossAutoScaler.main_loss_backward_scale
        MoEAuxLossAutoScaler.set_loss_scale(scale * _context_ranks())


def mtp_tokens(own_tokens: Tensor) -> Tensor:
    """Return what multi-token prediction should divide this rank's sum of losses by."""
    if _is_a_mean.get() and _context_ranks() > 1:
        return _mean_over_ranks(own_tokens)
    return own_tokens.clamp(min=1)


def _with_mean_loss(forward_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    output, loss_function = forward_step(*args, **kwargs)
    return output, loss_function and functools.partial(_mean_loss, loss_function)


def _mean_loss(loss_function: Callable[..., Any], output: Any, **kwargs: Any) -> Any:
    """Call a script's loss function. If it gives a sum and a count, the schedule divides them."""
    result = loss_function(output, **kwargs)
    if kwargs or len(result) != 3:
        return result
    total, tokens, report = result
    is_split = _context_ranks() > 1 and not compat.SCHEDULE_SCALES_THE_LOSS_FOR_CP
    if is_split:  # this changes nothing if the script has counted over the ranks itself
        tokens = torch.as_tensor(tokens, device=total.device)
        total = total * (tokens.clamp(min=1) / _mean_over_ranks(tokens))
    if compat.SCHEDULE_DIVIDES_BY_NO_TOKENS:
        tokens = torch.as_tensor(tokens).clamp(min=1)
    return total, tokens, report


def _mean_over_ranks(tokens: Tensor) -> Tensor:
    whole = tokens.to(torch.float32, copy=True)
    dist.all_reduce(whole, group=parallel_state.get_context_parallel_group())
    return whole.clamp(min=1) / _context_ranks()


def _context_ranks() -> int:
    group = parallel_state.get_context_parallel_group(check_initialized=False)
    return 1 if group is None else group.size()
