"""Megatron's wrapper for PyTorch's FSDP2, on any device and mesh, and for FSDP1 too.

The shards are the fp32 main weights. FSDP casts them as it all-gathers, so the optimizer needs no
copy of them.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from megatron.core import distributed, parallel_state
from megatron.core.distributed.data_parallel_base import _BaseDataParallel
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.transformer.module import Float16Module
from torch import Tensor, nn

from megatron_npu import compat
from megatron_npu.features.fsdp.mesh import shard_group
from megatron_npu.features.fsdp.sharding import shard_model, stop_accumulation_fusion
from megatron_npu.log import notice
from megatron_npu.ops import flat
from megatron_npu.patching import Patcher, overrides
from megatron_npu.settings import options
from megatron_npu.settings.exclusions import FSDP_WRAPPER
from megatron_npu.stubs.multi_tensor import local_norm

if TYPE_CHECKING:
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.transformer import TransformerConfig


class TorchFullyShardedDataParallel(distributed.TorchFullyShardedDataParallel):
    """Shards a model over the data-parallel ranks.

    `whole` lists the parameters that stay unsharded, and `full_shapes` has each parameter's shape
    before sharding.
    """

    def __init__(
        self,
        config: TransformerConfig,
        ddp_config: DistributedDataParallelConfig,
        module: nn.Module,
        sub_modules_to_wrap: Iterable[type] = (),
        *args: Any,
        **kwargs: Any,
    ) -> None:
        _BaseDataParallel.__init__(self, config, module)
        FSDP_WRAPPER.enforce(config)
        self.ddp_config = ddp_config
        process_group = compat.group_of_fsdp(args, kwargs)
        self.process_group = process_group or parallel_state.get_data_parallel_group(
            with_context_parallel=True
        )
        holder = module if isinstance(module, Float16Module) else self
        before = {name: (p.shape, vars(p)) for name, p in holder.module.named_parameters()}
        stop_accumulation_fusion(config, *module.modules())
        holder.module, self.device_mesh, self.whole = shard_model(
            holder.module, config, ddp_config, self.process_group, sub_modules_to_wrap
        )

        self.full_shapes = {}
        for name, param in holder.module.named_parameters():
            shape, attributes = before[name.replace("_fsdp_wrapped_module.", "")]
            for attribute, value in attributes.items():  # FSDP's new parameters lack Megatron's
                vars(param).setdefault(attribute, value)
            self.full_shapes[param] = shape
        for param in self.whole:  # so that one rank counts it in the norms
            param.shared = shard_group(self.device_mesh).rank() > 0

    @property
    def root(self) -> nn.Module:
        """The outermost of FSDP's units."""
        return self.module.module if isinstance(self.module, Float16Module) else self.module

    @overrides()
    def finish_grad_sync(self, force_all_reduce: bool = False) -> None:
        """Average the gradients of the unsharded parameters. FSDP has done so for the rest."""
        for param in self.whole:
            if param.requires_grad:
                if param.grad is None:
                    param.grad = torch.zeros_like(param)
                dist.all_reduce(param.grad, dist.ReduceOp.AVG, self.process_group)
        is_asked = options.get(options.parsed_arguments(), "check_for_nan_in_loss_and_grad")
        if is_asked or self.ddp_config.check_for_nan_in_grad:
            self._check_gradients()

    def _check_gradients(self) -> None:
        """End the run before a step if a gradient is not finite, as Megatron's DDP does."""
        norm = local_norm(param.grad for param in self.parameters() if param.grad is not None)
        for is_bad, what in ((torch.isnan, "NaN"), (torch.isinf, "infinite")):
            validate = get_rerun_state_machine().validate_result
            validate(norm, is_bad, message=f"a gradient under FSDP is {what}", fatal=True)

    @overrides()
    def scale_gradients(self, scaling_factor: Tensor | float) -> None:
        """Scale the gradients by a factor meant for their sum, where FSDP has their mean."""
        if not self.config.scale_grad:
            notice("With scale_grad off, FSDP's gradients are not divided by the count of tokens.")
            return
        grads = [flat.local(param.grad) for param in self.parameters() if param.grad is not None]
        flat.scale_(grads, scaling_factor * self.process_group.size())

    @overrides()
    def load_state_dict(self, state_dict: dict[str, Any], strict: bool = True) -> None:
        self.root.load_state_dict(state_dict, strict=strict)


def patch(patcher: Patcher) -> None:
    patcher.replace(
        "megatron.core.distributed.torch_fully_sharded_data_parallel.TorchFullyShardedDataParallel",
        TorchFullyShardedDataParallel,
        why="Upstream shards on one CUDA mesh, with no settings and no per-token scaling",
    )
