"""Mirrors megatron.core.optimizer: our Adam and multi-tensor operators where TE's would be."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from megatron.core.utils import get_model_config

from megatron_npu.core.distributed.torch_fully_sharded_data_parallel import (
    TorchFullyShardedDataParallel,
)
from megatron_npu.core.optimizer import clip_grads, distrib_optimizer, optimizer
from megatron_npu.errors import UnsupportedError
from megatron_npu.features.fsdp import sharded
from megatron_npu.ops import usage
from megatron_npu.patching import Patcher
from megatron_npu.settings import options
from megatron_npu.stubs.adam import MAIN_COPY, FusedAdam
from megatron_npu.stubs.multi_tensor import multi_tensor_l2norm, multi_tensor_scale


def get_megatron_optimizer(
    original: Callable[..., Any],
    config: Any,
    model_chunks: Sequence[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    if isinstance(model_chunks[0], TorchFullyShardedDataParallel):
        result = sharded.build(original, config, model_chunks[0], *args, **kwargs)
    else:
        result = original(config, model_chunks, *args, **kwargs)
    clip_grads.choose_clipping(result, get_model_config(model_chunks[0]))
    for member in getattr(result, "chained_optimizers", [result]):
        if isinstance(inner := getattr(member, "optimizer", None), FusedAdam):
            inner.use_fused_kernel = options.fuses(get_model_config(model_chunks[0]), "adamw")
            if inner.use_fused_kernel:  # the start-up summary comes before the first step
                usage.ran("adamw", "_fused_adamw_")
            for name in ("fp32_from_float16_groups", "shard_fp32_from_float16_groups"):
                for param in itertools.chain(*getattr(member, name, ())):
                    setattr(param, MAIN_COPY, True)
    return result


def quantize_param_shard(model_params: Sequence[Any], *args: Any, **kwargs: Any) -> None:
    """The distributed optimizer calls this on every step, with its fp8 parameters if any."""
    if len(model_params):
        raise UnsupportedError(
            "Atlas A2 and A3 have no fp8, so fp8 parameters cannot be updated. Train in bf16."
        )


def patch_optimizer(patcher: Patcher) -> None:
    package = "megatron.core.optimizer"
    patcher.add(
        package,
        {"Adam": FusedAdam, "USING_PYTORCH_OPTIMIZER": False},
        why="Fused AdamW without apex",
    )
    optimizer.patch(patcher)
    distrib_optimizer.patch(patcher)
    clip_grads.patch(patcher)
    patcher.wrap(
        f"{package}.get_megatron_optimizer",
        get_megatron_optimizer,
        why="The optimizer follows the model's options, and takes FSDP's shards",
    )
    patcher.replace(
        "megatron.core.utils.local_multi_tensor_l2_norm",
        multi_tensor_l2norm,
        why="Stock's gradient norm waits for the device once per parameter",
    )
    patcher.replace(
        "megatron.core.utils.local_multi_tensor_scale",
        multi_tensor_scale,
        why="Stock's clipping copies every gradient",
    )
    patcher.replace(
        "megatron.core.fp8_utils.quantize_param_shard",
        quantize_param_shard,
        why="Works without TE when there is no fp8 parameter, and refuses when there is",
    )
