"""Legacy's MLP, its layers, and their places in the pipeline."""

import functools
import importlib
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.transformer import transformer_block, transformer_layer
from torch import Tensor

from megatron_npu.core.transformer import transformer_block as block
from megatron_npu.core.transformer.mlp import gelu_of
from megatron_npu.legacy.model.switch_mlp import SwitchMLP
from megatron_npu.ops.swiglu import swiglu
from megatron_npu.patching import ModuleOverlay, Patcher, shadowing
from megatron_npu.releases import Releases

_MODULE = "megatron.legacy.model.transformer"


def mlp_init(
    original: Callable[..., None], self: Any, config: Any, *args: Any, **kwargs: Any
) -> None:
    original(self, config, *args, **kwargs)
    if self.swiglu and config.bias_activation_fusion:
        self.activation_func = swiglu
    elif self.activation_func is F.gelu:
        self.bias_gelu_fusion &= not (config.geglu or config.gelu_tanh)
        if not self.bias_gelu_fusion:
            gelu = gelu_of(config)
            self.activation_func = functools.partial(_gated, gelu) if config.geglu else gelu


def _gated(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return activation(gate) * up


def layer_init(
    original: Callable[..., None],
    self: Any,
    config: Any,
    layer_number: int,
    *args: Any,
    **kwargs: Any,
) -> None:
    stock = importlib.import_module(_MODULE)
    mlp: Any = functools.partial(SwitchMLP, layer_number=layer_number)
    if layer_number % (config.expert_interval or 1):
        mlp = stock.ParallelMLP
    elif "sinkhorn" in config.moe_router_load_balancing_type:  # what stock's always does
        mlp = stock.SwitchMLP
    with shadowing(stock, SwitchMLP=mlp):
        original(self, config, layer_number, *args, **kwargs)


def layer_forward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Recomputation still passes three arguments for the retriever, which is gone."""
    return original(*(args[:5] + args[8:] if len(args) == 10 else args), **kwargs)


def transformer_init(
    original: Callable[..., None], self: Any, config: Any, *args: Any, **kwargs: Any
) -> None:
    is_even = (
        config.pipeline_model_parallel_size == 1 or config.virtual_pipeline_model_parallel_size
    )
    with nullcontext() if is_even else _placing_layers_as_core_does(config):
        original(self, config, *args, **kwargs)


def _placing_layers_as_core_does(config: Any) -> Any:
    """Legacy numbers a stage's layers from 1 if it takes the stage for the first."""
    stock = importlib.import_module(_MODULE)
    layer = stock.ParallelTransformerLayer
    offset = transformer_layer.get_transformer_layer_offset(config)
    return shadowing(
        stock,
        _get_num_layers=lambda *args: transformer_block.get_num_layers_to_build(config),
        mpu=ModuleOverlay(parallel_state, get_pipeline_model_parallel_rank=lambda: 0),
        ParallelTransformerLayer=lambda config, number, **how: _built_as(
            layer, stock, config, number + offset, **how
        ),
    )


def _built_as(layer: type, stock: Any, *args: Any, **kwargs: Any) -> Any:
    with shadowing(stock, ParallelTransformerLayer=layer):  # its `super()` goes by that name
        return layer(*args, **kwargs)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        f"{_MODULE}.ParallelMLP.__init__", mlp_init, why="Fused SwiGLU, GeGLU and exact GELU"
    )
    patcher.wrap(
        f"{_MODULE}.ParallelTransformerLayer.__init__",
        layer_init,
        why="Experts with a capacity, in every --expert-interval-th layer",
    )
    patcher.wrap(
        f"{_MODULE}.ParallelTransformerLayer.forward",
        layer_forward,
        why="Stock's full recomputation passes too many arguments",
        releases=Releases(since="0.16"),
    )
    patcher.wrap(
        f"{_MODULE}.ParallelTransformer.__init__", transformer_init, why="Uneven pipeline stages"
    )
    patcher.wrap(
        f"{_MODULE}.ParallelTransformer.forward",
        block.forward,
        why="Layers share what they read from masks and lengths, in inference mode too",
    )
