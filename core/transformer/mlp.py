"""The MLP's GELU: exact on an NPU too, unless the tanh form is asked for."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F

from megatron_npu.ops.gelu import exact_gelu
from megatron_npu.patching import Patcher
from megatron_npu.settings import options


def gelu_of(config: Any) -> Callable[..., Any]:
    if config.gelu_tanh:
        return functools.partial(F.gelu, approximate="tanh")
    return functools.partial(exact_gelu, fused=options.fuses(config, "gelu"))


def mlp_init(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    # With bias_activation_fusion Megatron means the tanh form, and tests for F.gelu by identity.
    if self.config.activation_func is F.gelu and not self.config.bias_activation_fusion:
        gelu = gelu_of(self.config)
        if self.activation_func is F.gelu:
            self.activation_func = gelu
        if self.config.gated_linear_unit:  # the gate reads the config, which must stay stock
            self.config = copy.copy(self.config)
            self.config.activation_func = gelu


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.transformer.mlp.MLP.__init__",
        mlp_init,
        why="On an NPU F.gelu silently computes the tanh form",
    )
