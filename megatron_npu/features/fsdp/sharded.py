"""The optimizer of a model under FSDP, whose state is keyed by the parameters' names."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from megatron.core.optimizer import ChainedOptimizer
from torch.distributed.tensor import DTensor

from megatron_npu.features.clipping import clip_on_device
from megatron_npu.features.fsdp.mesh import shard_group
from megatron_npu.stubs.adam import FusedAdam

if TYPE_CHECKING:
    from megatron.core.distributed import TorchFullyShardedDataParallel
    from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig


class ShardedOptimizer(ChainedOptimizer):
    """Megatron's chain of optimizers, which saves and loads through `torch.distributed`."""

    def __init__(
        self, members: list[MegatronOptimizer], model: TorchFullyShardedDataParallel
    ) -> None:
        super().__init__(members)
        self._model = model
        self._inner = [member.optimizer for member in members if member.optimizer]

    def state_dict(self, is_loading: bool = False) -> Any:
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        for inner in self._inner:
            if isinstance(inner, FusedAdam):  # torch would make the state by taking a step
                for group in inner.param_groups:
                    group.setdefault("step", 0)
                    inner.create_state(group["params"])
        return get_optimizer_state_dict(self._model.root, self._inner)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict

        set_optimizer_state_dict(self._model.root, self._inner, state_dict)


def build(
    get_optimizer: Callable[..., Any],
    config: OptimizerConfig,
    model: TorchFullyShardedDataParallel,
    *args: Any,
    **kwargs: Any,
) -> ShardedOptimizer:
    """Build the optimizer of a sharded model with Megatron's own `get_optimizer`."""
    config = copy.copy(config)
    config.bf16 = False  # the shards are in fp32
    with _full_shapes(model):
        members = get_optimizer(config, [model], *args, **kwargs).chained_optimizers
    if not any(isinstance(param, DTensor) for param in model.parameters()):  # FSDP1
        for member in members:
            member.grad_stats_parallel_group = shard_group(model.device_mesh)
    optimizer = ShardedOptimizer(members, model)
    if any(param.device.type != model.device_mesh.device_type for param in model.parameters()):
        optimizer.clipping = clip_on_device  # Megatron's refuses offloaded gradients
    return optimizer


@contextmanager
def _full_shapes(model: TorchFullyShardedDataParallel) -> Iterator[None]:
    """Show each parameter in its full shape while the optimizer forms its groups.

    FSDP1's shards are flat, and Megatron gives no weight decay to what looks like a bias.
    """
    shards = {p: p.data for p, shape in model.full_shapes.items() if p.shape != shape}
    for param in shards:
        param.data = param.new_empty(()).expand(model.full_shapes[param])
    try:
        yield
    finally:
        for param, shard in shards.items():
            param.data = shard
