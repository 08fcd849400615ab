"""Two more ways to clip gradients than Megatron's.

`adaptive_clip_grad_norm` clips by the running mean and variance of the gradient norm.
`clip_grad_async` clips as Megatron does, but keeps the norm on the device and so needs no host
sync. The chosen rule is the optimizer's attribute `clipping`.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import utils
from torch import Tensor

from megatron_npu import compat
from megatron_npu.errors import CheckpointError, OptionError, UnsupportedError
from megatron_npu.log import notice, warn
from megatron_npu.ops import flat
from megatron_npu.settings import options
from megatron_npu.settings.exclusions import OUR_CLIPPING
from megatron_npu.stubs.multi_tensor import local_norm

if TYPE_CHECKING:
    from megatron.core.optimizer import ChainedOptimizer, MegatronOptimizer
    from megatron.core.transformer import TransformerConfig


# The statistics live in the parameter groups, which every checkpoint format saves.
STATISTICS = "adaptive_clip_grad_norm"
_VERSION = 1


class Clip(NamedTuple):
    """A rule's decision: the factor for the gradients, and the norm for the log."""

    factor: Tensor | float | None  # None skips the step
    reported_norm: Tensor | float


def clip_on_device(optimizer: ChainedOptimizer, norm: Tensor) -> Clip:
    """Clip to `clip_grad`, with a factor that stays on the device."""
    limit = optimizer.config.clip_grad
    return Clip((limit / (norm + 1e-6)).clamp(max=1.0) if limit > 0 else 1.0, norm)


class AdaptiveClipping:
    """Clips a norm that is over three standard deviations above the running mean.

    A clipped step does not enter the statistics, and one whose norm is not finite is skipped.
    """

    def __init__(self, decay: float) -> None:
        self.decay = decay

    def __call__(self, optimizer: ChainedOptimizer, norm_on_device: Tensor) -> Clip:
        norm, groups = norm_on_device.item(), optimizer.param_groups
        if not math.isfinite(norm):
            warn(f"The gradient norm is {norm}, so this step is skipped.")
            return Clip(None, norm)
        saved = groups[0].get(STATISTICS) if groups else None
        if saved is None:
            mean, variance = min(3 * norm, 1.0), 0.0
        else:
            mean, variance = _read(saved)
            threshold = mean + 3 * math.sqrt(variance)
            alarm = mean + 5 * math.sqrt(variance)
            if norm > max(alarm, 5.0):
                warn(f"The gradient norm {norm:.4g} is a spike. It is clipped to {threshold:.4g}.")
            if norm > threshold:
                factor = threshold / (norm + 1e-6 * threshold)
                return Clip(factor, norm * factor)
            mean = self.decay * mean + (1 - self.decay) * norm
            variance = self.decay * variance + (1 - self.decay) * (mean - norm) ** 2
        for group in groups:  # a mean of 0 would clip everything to nothing, for good
            group[STATISTICS] = (_VERSION, mean, variance) if mean else None
        return Clip(1.0, norm)


def _read(saved: tuple[Any, ...]) -> tuple[Any, ...]:
    if saved[0] > _VERSION:
        raise CheckpointError(
            "A newer megatron_npu saved the clipping's state. Upgrade, or pass --no-load-optim."
        )
    return saved[1:]


def choose_clipping(optimizer: ChainedOptimizer, config: TransformerConfig) -> None:
    """Give an optimizer the rule that the model's config asks for, if it asks for one."""
    if decay := options.value(config, "adaptive_clip_grad_norm"):
        if optimizer.config.clip_grad <= 0:
            raise OptionError("adaptive_clip_grad_norm needs clipping on. Pass --clip-grad 1.0.")
        if options.value(config, "clip_grad_async"):
            notice("Adaptive clipping reads the gradient norm, so clip_grad_async has no effect.")
        optimizer.clipping = AdaptiveClipping(decay)
        for group in optimizer.param_groups:
            group[STATISTICS] = None
    elif options.value(config, "clip_grad_async"):
        optimizer.clipping = clip_on_device
    else:
        return
    _refuse_other_rules(optimizer)


def _refuse_other_rules(optimizer: MegatronOptimizer) -> None:
    """Refuse the settings that the table lists, and two things that only the optimizer shows."""
    OUR_CLIPPING.enforce(optimizer.config)
    if not hasattr(optimizer, "chained_optimizers"):
        raise UnsupportedError(OUR_CLIPPING.message.format("Megatron-FSDP"))
    params = [param for group in optimizer.param_groups for param in group["params"]]
    if any(getattr(param, "grad_norm_group", None) for param in params):
        raise UnsupportedError(OUR_CLIPPING.message.format("parameters that are clipped apart"))


def _squared_norm(member: MegatronOptimizer) -> Tensor:
    """Return the squared gradient norm of one optimizer in a chain, summed over its ranks."""
    grads, shards = compat.grads_for_norm(member), None
    for grad in grads:
        shards = utils.get_data_parallel_group_if_dtensor(grad, shards)
    square = local_norm(grads).square()
    if shards is not None:
        dist.all_reduce(square, group=shards)
    dist.all_reduce(square, group=member.get_grad_stats_parallel_group())
    return square


@torch.no_grad()
def clipped_step(chain: ChainedOptimizer) -> tuple[bool, Any, Any]:
    """Step under the optimizer's rule. Return the success, the norm and the count of zeros."""
    if chain.prepare_grads():  # an overflow in fp16
        return False, None, None
    norm = torch.cat([_squared_norm(member) for member in chain.chained_optimizers]).sum().sqrt()
    factor, reported_norm = chain.clipping(chain, norm)
    if factor is None:
        return False, reported_norm, None
    if isinstance(factor, Tensor) or factor < 1:
        params = (p for member in chain.chained_optimizers for p in member.get_parameters())
        grads = (getattr(param, "decoupled_grad", param.grad) for param in params)
        flat.scale_([flat.local(grad) for grad in grads if grad is not None], factor)
    zeros = chain.count_zeros() if chain.config.log_num_zeros_in_grad else None
    return chain.step_with_ready_grads(), reported_norm, zeros


def has_own_rule(optimizer: ChainedOptimizer) -> bool:
    """Whether an optimizer clips by one of our rules, and so must step by `clipped_step`."""
    return "clipping" in vars(optimizer)
