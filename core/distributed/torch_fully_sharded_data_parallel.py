"""Megatron's wrapper for PyTorch's FSDP2, on any device and mesh, and for FSDP1 too.

The shards are the fp32 main weights. FSDP casts them as it gathers, so the optimizer needs no copy.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import distributed, parallel_state
from megatron.core.distributed.data_parallel_base import _BaseDataParallel
from megatron.core.transformer.module import Float16Module
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from megatron_npu.errors import UnsupportedError
from megatron_npu.features.fsdp.mesh import shard_group
from megatron_npu.features.fsdp.placement import materialize, share_buffers
from megatron_npu.features.fsdp.settings import Settings
from megatron_npu.features.fsdp.units import lacks_main_copy
from megatron_npu.log import notice
from megatron_npu.ops import flat
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases
from megatron_npu.settings import options


class TorchFullyShardedDataParallel(distributed.TorchFullyShardedDataParallel):
    def __init__(
        self,
        config: Any,
        ddp_config: Any,
        module: nn.Module,
        sub_modules_to_wrap: Iterable[type] = (),
        disable_bucketing: bool = False,
        process_group: Any = None,
    ) -> None:
        _BaseDataParallel.__init__(self, config, module)
        refuse_beside_fsdp(config)
        self.ddp_config = ddp_config
        self.process_group = process_group or parallel_state.get_data_parallel_group(
            with_context_parallel=True
        )
        holder = module if isinstance(module, Float16Module) else self
        before = {name: (p.shape, vars(p)) for name, p in holder.module.named_parameters()}
        stop_accumulation_fusion(config, *module.modules())
        holder.module, self.device_mesh, self.whole = self._shard(
            holder.module, sub_modules_to_wrap
        )

        self.full_shapes = {}
        for name, param in holder.module.named_parameters():
            shape, attributes = before[name.replace("_fsdp_wrapped_module.", "")]
            vars(param).update(attributes | vars(param))
            self.full_shapes[param] = shape
        for param in self.whole:  # so that one rank counts it in the norms
            param.shared = shard_group(self.device_mesh).rank() > 0

    @property
    def root(self) -> nn.Module:
        """The outermost of FSDP's units."""
        return self.module.module if isinstance(self.module, Float16Module) else self.module

    def _shard(self, model: Any, further_units: Iterable[type]) -> tuple[nn.Module, Any, list[Any]]:
        from megatron_npu.features.fsdp import fsdp1, fsdp2  # slow to import

        config, group = self.config, self.process_group
        if config.use_fsdp1:
            return fsdp1.shard(model, config, group)
        path = getattr(self.ddp_config, "fsdp2_config_path", None) or config.fsdp2_config_path
        if hasattr(model, "fully_shard") and _shards_itself(model, group, path):
            mesh = next(p.device_mesh for p in model.parameters() if isinstance(p, DTensor))
            return model, mesh, [p for p in model.parameters() if not isinstance(p, DTensor)]
        settings = Settings.read(path, group.size())
        if settings.reshard_after_forward is None:
            asked = getattr(self.ddp_config, "reshard_after_forward", True)
            settings = dataclasses.replace(settings, reshard_after_forward=asked)
        return fsdp2.shard(model, config, group, settings, further_units)

    def finish_grad_sync(self, force_all_reduce: bool = False) -> None:
        for param in self.whole:
            if param.requires_grad:
                param.grad = torch.zeros_like(param) if param.grad is None else param.grad
                dist.all_reduce(param.grad, dist.ReduceOp.AVG, self.process_group)

    def scale_gradients(self, scaling_factor: Tensor | float) -> None:
        """The factor is meant for a sum over the ranks, and FSDP has averaged."""
        if not self.config.scale_grad:
            notice("With scale_grad off, FSDP's gradients are not divided by the count of tokens.")
            return
        grads = [flat.local(param.grad) for param in self.parameters() if param.grad is not None]
        flat.scale_(grads, scaling_factor * self.process_group.size())

    def load_state_dict(self, state_dict: Any, strict: bool = True) -> None:
        self.root.load_state_dict(state_dict, strict=strict)


def _shards_itself(model: Any, group: Any, path: str | None) -> bool:
    """It knows nothing of where weights wait, so it gets them all, on the device."""
    if any(map(lacks_main_copy, model.parameters())):
        raise UnsupportedError(
            "A model that shards itself must be in fp32, with FSDP's mixed precision. Drop --bf16."
        )
    materialize(model.parameters(), group)
    share_buffers(model, group)
    return model.fully_shard(group, path)


def refuse_beside_fsdp(settings: Any) -> None:
    """For a config, or the parsed arguments."""
    kinds = ("tensor", "pipeline", "expert")
    asked = {
        **{f"{k} parallelism": getattr(settings, f"{k}_model_parallel_size") > 1 for k in kinds},
        "the distributed optimizer": getattr(settings, "use_distributed_optimizer", False),
        "fp16": settings.fp16,
        "LoRA": options.value(settings, "lora_target_modules"),
    }
    if found := [name for name in asked if asked[name]]:
        raise UnsupportedError(
            f"FSDP does not combine with {' or '.join(found)}. Drop that, or shard with "
            "--use-distributed-optimizer in the place of FSDP."
        )


def stop_accumulation_fusion(*holders: Any) -> None:
    for holder in holders:
        if getattr(holder, "gradient_accumulation_fusion", False):
            notice("FSDP owns the gradients, so gradient accumulation fusion is off.")
            holder.gradient_accumulation_fusion = False


def get_data_parallel_group_if_dtensor(tensor: Tensor, data_parallel_group: Any = None) -> Any:
    """Megatron asks of each tensor in turn, so a plain one must not erase the answer."""
    return shard_group(tensor.device_mesh) if isinstance(tensor, DTensor) else data_parallel_group


def ddp_config_init(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    self.fsdp2_config_path = kwargs.pop("fsdp2_config_path", None) or getattr(
        options.parsed_arguments(), "fsdp2_config_path", None
    )
    original(self, *args, **kwargs)


def patch_fsdp(patcher: Patcher) -> None:
    package = "megatron.core.distributed"
    patcher.replace(
        f"{package}.TorchFullyShardedDataParallel",
        TorchFullyShardedDataParallel,
        why="Stock shards on one CUDA mesh, with no settings and no per-token scaling",
    )
    why = "The data-parallel config takes fsdp2_config_path"
    patcher.wrap(f"{package}.DistributedDataParallelConfig.__init__", ddp_config_init, why=why)
    patcher.wrap(
        f"{package}.TorchFullyShardedDataParallelConfig.__init__",
        ddp_config_init,
        why=why,
        releases=Releases(since="0.13"),
    )
    patcher.replace(
        "megatron.core.utils.get_data_parallel_group_if_dtensor",
        get_data_parallel_group_if_dtensor,
        why="On a two-dimensional mesh, norms are summed over the shards only",
    )
