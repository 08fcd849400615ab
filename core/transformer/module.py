"""The base class of Megatron's modules, and its wrapper for 16-bit models."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from megatron_npu.backends.determinism import request_deterministic_algorithms
from megatron_npu.features import fp32_autoencoder, mc2
from megatron_npu.layers.norms import OF_A_NORM
from megatron_npu.patching import Patcher
from megatron_npu.settings import options
from megatron_npu.settings.config import check_config
from megatron_npu.settings.fusions import choose_fusions

if TYPE_CHECKING:
    from megatron.core.transformer import MegatronModule
    from megatron.core.transformer.module import Float16Module


def settle(config: TransformerConfig) -> None:
    """Check a config and choose its fusions.

    This happens each time that a module is built, because hosts change a config's fields after they
    have made it.
    """
    check_config(config)
    choose_fusions(config)
    mc2.warn_if_idle(config)
    if config.use_deter_comp:
        request_deterministic_algorithms()


def module_init(
    original: Callable[..., None], self: MegatronModule, config: TransformerConfig
) -> None:
    """Settle the config, and then build the module."""
    if isinstance(config, TransformerConfig):
        settle(config)
    original(self, config)


def float16_init(
    original: Callable[..., None], self: Float16Module, config: TransformerConfig, module: nn.Module
) -> None:
    """Cast a model to 16 bits, except for routers' biases and what our options keep in fp32."""
    with fp32_autoencoder.left_out(self, config, module):
        original(self, config, module)
    for router in module.modules():  # before 0.14 its bias would be loaded in 16 bits
        if isinstance(bias := getattr(router, "expert_bias", None), Tensor):
            bias.data = bias.data.float()
    if options.value(config, "init_norm_weight_in_fp32"):
        for parameter in module.parameters():
            if getattr(parameter, OF_A_NORM, False):
                parameter.data = parameter.data.float()


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.transformer.module.Float16Module.__init__",
        float16_init,
        why="The routers' biases stay in fp32, and on request so do norms and an autoencoder",
    )
    patcher.wrap(
        "megatron.core.transformer.module.MegatronModule.__init__",
        module_init,
        why="Check the config and choose its fusions when a module is built",
    )
