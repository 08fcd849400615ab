"""Megatron's DDP, which lets our operators add to `main_grad` as its own linear layers do."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from megatron_npu import compat
from megatron_npu.errors import OptionError
from megatron_npu.features import optimizer_instances, param_gather
from megatron_npu.ops import delayed, main_grad
from megatron_npu.patching import Patcher, shadowing
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.distributed import DistributedDataParallel


def ddp_init(
    original: Callable[..., None], self: DistributedDataParallel, *args: Any, **kwargs: Any
) -> None:
    """Build the buffers, with the experts' sharded within one instance of the optimizer."""
    with optimizer_instances.expert_groups_of_one_instance():
        original(self, *args, **kwargs)
    optimizer_instances.join_expert_buckets(self)


def make_backward_post_hook(
    original: Callable[..., Callable[..., None]], self: DistributedDataParallel, param: Tensor
) -> Callable[..., None]:
    """Return a parameter's hook, and mark the parameter if operators may add to its `main_grad`.

    Such an operator leaves `param.grad` empty, which the hook must then accept. If its GEMM is
    delayed, so is the hook.
    """
    hook = original(self, param)
    if not options.fuses(self.config, "weight_gradient") and hasattr(param, "main_grad"):
        setattr(param.main_grad, main_grad.UNFUSED, True)
    fuses = options.value(self.config, "optimization_level") > 0
    if not (fuses and self.config.gradient_accumulation_fusion):
        vars(param).pop(main_grad.MARK, None)
        return hook
    setattr(param, main_grad.MARK, True)

    def tolerant_hook(*args: Any) -> None:
        if delayed.is_pending(param):
            param.grad = None  # a placeholder, if any
            delayed.afterwards(param, functools.partial(ready_hook, *args))
        else:
            ready_hook(*args)

    def ready_hook(*args: Any) -> None:
        main_grad.wait_for_writes(param)
        if param.grad is not None or not self.ddp_config.overlap_grad_reduce:
            hook(*args)
            return
        # Megatron insists on a gradient, so show it one that it will not add.
        param.grad = param.detach()
        with shadowing(param, grad_added_to_main_grad=True, zero_out_wgrad=False):
            hook(*args)
        param.grad = None

    return tolerant_hook


def make_forward_pre_hook(
    original: Callable[..., Callable[..., None]], self: DistributedDataParallel
) -> Callable[..., None]:
    """Return the hook that waits for a module's parameters, marked so that others can find it."""
    return param_gather.marked(original(self))


def finish_grad_sync(
    original: Callable[..., None], self: DistributedDataParallel, *args: Any, **kwargs: Any
) -> None:
    """Reduce the gradients, with any that are still delayed since nobody called `backward_dw`."""
    delayed.finish(self.module.parameters())
    original(self, *args, **kwargs)


def start_param_sync(
    original: Callable[..., None],
    self: DistributedDataParallel,
    *args: Any,
    dense_or_moe_group: str | None = None,
    **kwargs: Any,
) -> None:
    """Start to all-gather the parameters: all, or only the "dense" or the "moe" ones."""
    if dense_or_moe_group not in (None, "dense", "moe"):
        raise OptionError(
            f"dense_or_moe_group is 'dense', 'moe' or None, not {dense_or_moe_group!r}."
        )
    with param_gather.only(dense_or_moe_group):
        original(self, *args, **kwargs)


def patch(patcher: Patcher) -> None:
    ddp = "megatron.core.distributed.distributed_data_parallel.DistributedDataParallel"
    patcher.wrap(
        f"{ddp}.__init__",
        ddp_init,
        why="Several instances of the distributed optimizer work with expert parallelism",
        releases=compat.OPTIMIZER_INSTANCES_LACK_GROUPS,
    )
    patcher.wrap(
        f"{ddp}._make_backward_post_hook",
        make_backward_post_hook,
        why="Gradient accumulation fusion also for RMSNorm, the embedding and the fused loss",
    )
    patcher.wrap(
        f"{ddp}._make_forward_pre_hook",
        make_forward_pre_hook,
        why="Overlapped shared experts would wait for their bucket on their own stream only",
    )
    patcher.wrap(
        f"{ddp}.finish_grad_sync",
        finish_grad_sync,
        why="No delayed weight gradient may be left out of the step",
    )
    patcher.wrap(
        f"{ddp}.start_param_sync",
        start_param_sync,
        why="The dense and the expert optimizer would each gather every bucket",
    )
