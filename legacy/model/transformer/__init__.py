"""Legacy's attention, MLP and layers, and the layers' places in the pipeline."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.transformer import transformer_block, transformer_layer

from megatron_npu.core.fusions.fused_bias_gelu import bias_gelu_impl
from megatron_npu.features.switch_mlp import SwitchMLP
from megatron_npu.layers.gelu import gelu_of
from megatron_npu.legacy.model.transformer.attention import (
    CoreAttention,
    FlashSelfAttention,
    ParallelAttention,
)
from megatron_npu.ops.cache import one_forward_pass
from megatron_npu.ops.gelu import geglu
from megatron_npu.ops.swiglu import swiglu
from megatron_npu.patching import ModuleOverlay, Patcher, shadowing
from megatron_npu.releases import Releases
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from megatron.legacy.model.transformer import (
        ParallelMLP,
        ParallelTransformer,
        ParallelTransformerLayer,
    )


_MODULE = "megatron.legacy.model.transformer"


def mlp_init(
    original: Callable[..., None],
    self: ParallelMLP,
    config: TransformerConfig,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Build the MLP, with our SwiGLU, or with the GELU or GeGLU that the config means."""
    original(self, config, *args, **kwargs)
    if self.swiglu and config.bias_activation_fusion:
        self.activation_func = swiglu
    elif self.activation_func is F.gelu:
        if config.geglu or config.gelu_tanh:
            self.bias_gelu_fusion = False
        if config.geglu:
            fused = options.fuses(config, "gelu")
            self.activation_func = functools.partial(geglu, tanh=config.gelu_tanh, fused=fused)
        elif not self.bias_gelu_fusion:
            self.activation_func = gelu_of(config)


def layer_init(
    original: Callable[..., None],
    self: ParallelTransformerLayer,
    config: TransformerConfig,
    layer_number: int,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Build a layer with a dense MLP, or with experts in every `expert_interval`-th layer."""
    upstream = importlib.import_module(_MODULE)
    mlp: Any = functools.partial(SwitchMLP, layer_number=layer_number)
    if layer_number % (config.expert_interval or 1):
        mlp = upstream.ParallelMLP
    elif (
        "sinkhorn" in config.moe_router_load_balancing_type
    ):  # the only routing that upstream's has
        mlp = upstream.SwitchMLP
    with shadowing(upstream, SwitchMLP=mlp):
        original(self, config, layer_number, *args, **kwargs)


def layer_forward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Drop the three arguments that recomputation still passes for the retriever, which is gone."""
    if len(args) == 10:
        args = args[:5] + args[8:]
    return original(*args, **kwargs)


def transformer_init(
    original: Callable[..., None],
    self: ParallelTransformer,
    config: TransformerConfig,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Build a stage's layers, as many as core would put on that stage."""
    is_even = (
        config.pipeline_model_parallel_size == 1 or config.virtual_pipeline_model_parallel_size
    )
    with nullcontext() if is_even else _placing_layers_as_core_does(config):
        original(self, config, *args, **kwargs)


def _placing_layers_as_core_does(config: TransformerConfig) -> AbstractContextManager[None]:
    """Have legacy take the count and the numbers of a stage's layers from core.

    It numbers them from 1 if it takes the stage for the first, so we say that and add the offset.
    """
    upstream = importlib.import_module(_MODULE)
    layer_class = upstream.ParallelTransformerLayer
    offset = transformer_layer.get_transformer_layer_offset(config)

    def build_layer(config: TransformerConfig, number: int, **kwargs: Any) -> Any:
        # The class calls `super()` by its own name, so it gets that name back meanwhile.
        with shadowing(upstream, ParallelTransformerLayer=layer_class):
            return layer_class(config, number + offset, **kwargs)

    return shadowing(
        upstream,
        _get_num_layers=lambda *args: transformer_block.get_num_layers_to_build(config),
        mpu=ModuleOverlay(parallel_state, get_pipeline_model_parallel_rank=lambda: 0),
        ParallelTransformerLayer=build_layer,
    )


def transformer_forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run the layers, which share what they read from masks and lengths."""
    with one_forward_pass():
        return original(*args, **kwargs)


def patch(patcher: Patcher) -> None:
    patcher.supply(
        _MODULE,
        {"bias_gelu_impl": bias_gelu_impl},
        why="One GELU operator, where the uncompiled formula takes nine",
    )
    for kind in (CoreAttention, FlashSelfAttention, ParallelAttention):
        patcher.replace(
            f"{_MODULE}.{kind.__name__}",
            kind,
            why="Fused attention with grouped queries, biases, ALiBi and windows",
        )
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
        why="Upstream's full recomputation passes too many arguments",
        releases=Releases(since="0.16"),
    )
    patcher.wrap(
        f"{_MODULE}.ParallelTransformer.__init__", transformer_init, why="Uneven pipeline stages"
    )
    patcher.wrap(
        f"{_MODULE}.ParallelTransformer.forward",
        transformer_forward,
        why="Layers share what they read from masks and lengths, in inference mode too",
    )
