"""Settle a config when a module is built from it: hosts change its fields after making it."""

from collections.abc import Callable
from typing import Any

from megatron.core.transformer.transformer_config import TransformerConfig

from megatron_npu.backends.determinism import request_deterministic_algorithms
from megatron_npu.features.mc2 import check_mc2
from megatron_npu.patching import Patcher, overriding
from megatron_npu.settings import options
from megatron_npu.settings.config import check_config
from megatron_npu.settings.fusions import choose_fusions


def settle(config: Any) -> None:
    check_config(config)
    choose_fusions(config)
    check_mc2(config)
    if config.use_deter_comp:
        request_deterministic_algorithms()


def module_init(original: Callable[..., None], self: Any, config: Any) -> None:
    if isinstance(config, TransformerConfig):
        settle(config)
    original(self, config)


def float16_init(original: Callable[..., None], self: Any, config: Any, module: Any) -> None:
    if not (options.value(config, "ae_float32") and module._modules.get("ae")):
        original(self, config, module)
        return
    with overriding(module._modules, {"ae": None}):
        original(self, config, module)
    module.ae.float()
    self.float16_convertor = lambda inputs: inputs


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.transformer.module.Float16Module.__init__",
        float16_init,
        why="ae_float32 keeps an autoencoder and its inputs in fp32",
    )
    patcher.wrap(
        "megatron.core.transformer.module.MegatronModule.__init__",
        module_init,
        why="Check the config and choose its fusions when a module is built",
    )
