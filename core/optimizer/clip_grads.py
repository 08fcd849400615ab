"""Two more ways to clip gradients: by running statistics, and with no wait for the device."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import utils
from torch import Tensor

from megatron_npu.errors import CheckpointError, OptionError, UnsupportedError
from megatron_npu.log import is_first_rank, logger, notice
from megatron_npu.ops import flat
from megatron_npu.patching import Patcher
from megatron_npu.settings import options
from megatron_npu.stubs.multi_tensor import multi_tensor_l2norm

# The statistics live in the parameter groups, which every checkpoint format saves.
STATISTICS, _VERSION = "adaptive_clip_grad_norm", 1


class Clip(NamedTuple):
    factor: Tensor | float | None  # None skips the step
    reported_norm: Tensor | float


def clip_on_device(optimizer: Any, norm: Tensor) -> Clip:
    limit = optimizer.config.clip_grad
    return Clip((limit / (norm + 1e-6)).clamp(max=1.0) if limit > 0 else 1.0, norm)


class AdaptiveClipping:
    def __init__(self, decay: float) -> None:
        self.decay = decay

    def __call__(self, optimizer: Any, norm_on_device: Tensor) -> Clip:
        norm, groups = norm_on_device.item(), optimizer.param_groups
        if not math.isfinite(norm):
            _warn(f"The gradient norm is {norm}, so this step is skipped.")
            return Clip(None, norm)
        if (saved := groups[0].get(STATISTICS) if groups else None) is None:
            mean, variance = min(3 * norm, 1.0), 0.0
        else:
            mean, variance = _read(saved)
            threshold, alarm = (mean + n * math.sqrt(variance) for n in (3, 5))
            if norm > max(alarm, 5.0):
                _warn(f"The gradient norm {norm:.4g} is a spike. It is clipped to {threshold:.4g}.")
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


def _warn(message: str) -> None:
    if is_first_rank():
        logger.warning("megatron_npu: %s", message)


def choose_clipping(optimizer: Any, config: Any) -> None:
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


def _refuse_other_rules(optimizer: Any) -> None:
    config = optimizer.config
    found = {
        f"the optimizer {config.optimizer}": config.optimizer not in ("adam", "sgd"),
        "Megatron-FSDP": not hasattr(optimizer, "chained_optimizers"),
        "grad_norm_skip_threshold": getattr(config, "grad_norm_skip_threshold", math.inf)
        < math.inf,
        "dsa_indexer_clip_grad": getattr(config, "dsa_indexer_clip_grad", None) is not None,
        "parameters that are clipped apart": any(
            getattr(param, "grad_norm_group", None)
            for group in optimizer.param_groups
            for param in group["params"]
        ),
    }
    for rule in filter(found.__getitem__, found):
        raise UnsupportedError(
            f"adaptive_clip_grad_norm and clip_grad_async do not combine with {rule}. Drop one."
        )


def _squared_norm(member: Any) -> Tensor:
    select = getattr(member, "get_grads_for_grad_norm", None) or member.get_main_grads_for_grad_norm
    grads, shards = select(), None
    for grad in grads:
        shards = utils.get_data_parallel_group_if_dtensor(grad, shards)
    here = torch.empty(0, device="cuda")
    square = multi_tensor_l2norm(0, here, [[*map(flat.local, grads)]], False)[0].square()
    if shards is not None:
        dist.all_reduce(square, group=shards)
    dist.all_reduce(square, group=member.get_grad_stats_parallel_group())
    return square


@torch.no_grad()
def _clipped_step(chain: Any) -> tuple[bool, Any, Any]:
    if chain.prepare_grads():  # an overflow in fp16
        return False, None, None
    norm = torch.cat([*map(_squared_norm, chain.chained_optimizers)]).sum().sqrt()
    factor, reported_norm = chain.clipping(chain, norm)
    if factor is None:
        return False, reported_norm, None
    if isinstance(factor, Tensor) or factor < 1:
        params = (p for member in chain.chained_optimizers for p in member.get_parameters())
        flat.scale_([flat.local(p.grad) for p in params if p.grad is not None], factor)
    zeros = chain.count_zeros() if chain.config.log_num_zeros_in_grad else None
    return chain.step_with_ready_grads(), reported_norm, zeros


def step(original: Callable[[Any], Any], self: Any) -> Any:
    return _clipped_step(self) if "clipping" in vars(self) else original(self)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.optimizer.optimizer.ChainedOptimizer.step",
        step,
        why="adaptive_clip_grad_norm and clip_grad_async",
    )
