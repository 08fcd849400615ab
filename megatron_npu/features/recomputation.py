"""`recompute_norm` and `recompute_activation_function`: outputs that backward computes again.

The GEMM after a norm or an activation saves that operator's output, which follows cheaply from the
input that the operator has saved itself. So as a layer's forward pass ends, the memory under those
outputs is freed, and as its backward pass starts, it is filled again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.experts import TEGroupedMLP
from torch import Tensor, nn

from megatron_npu.layers import dropped
from megatron_npu.log import notice
from megatron_npu.patching import overriding
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_layer import TransformerLayer


def add_to(layer: TransformerLayer, number_in_stage: int) -> None:
    """Have a layer drop the outputs that its config names for the layer of this number, from 1."""
    kinds = {kind for kind in dropped.KINDS if _applies(layer.config, kind, number_in_stage)}
    if not kinds:
        return
    layer.register_forward_pre_hook(functools.partial(_begin, kinds))
    layer.register_forward_hook(_end, always_call=True)
    if dropped.ACTIVATION in kinds:
        for module in layer.modules():
            if isinstance(module, (MLP, TEGroupedMLP)):
                _Activation(module)
            elif type(module).__name__ == "GroupedMLP":
                notice(
                    "The grouped experts of --transformer-impl local keep their activations, "
                    "despite --recompute-activation-function. Leave that implementation out."
                )


def _applies(config: TransformerConfig, kind: str, number: int) -> bool:
    """A count of layers starts after those that Megatron recomputes whole."""
    count = options.value(config, f"recompute_{kind}_num_layers")
    if (config.recompute_granularity, config.recompute_method) == ("full", "block"):
        number -= config.recompute_num_layers
    return options.value(config, f"recompute_{kind}") and (count is None or 0 < number <= count)


def _begin(kinds: set[str], layer: nn.Module, args: Any) -> None:
    dropped.begin(kinds)


def _end(layer: nn.Module, args: Any, output: Any) -> None:
    dropped.end(output[0] if isinstance(output, tuple) else output)


class _ActivatedError(Exception):
    """Carries the activation out of an MLP's forward pass."""


class _Activation:
    """Offers what lies between an MLP's two linear layers, whatever that is in this release.

    It listens to those layers anew in each call, since a LoRA library may have replaced them.
    """

    def __init__(self, mlp: Any) -> None:
        mlp.register_forward_pre_hook(self._listen, with_kwargs=True)
        mlp.register_forward_hook(self._stop_listening, always_call=True)
        self._hooks: list[Any] = []

    def _listen(self, mlp: Any, args: Any, kwargs: Any) -> None:
        if not dropped.wants(dropped.ACTIVATION):
            return
        seen: list[Any] = []

        def after_the_first(layer: nn.Module, inputs: Any, outputs: Any) -> None:
            seen[:] = outputs, outputs[0]._version

        def before_the_second(layer: nn.Module, inputs: Any) -> None:
            outputs, version = seen
            if outputs[0]._version == version:  # or else it could not be computed again
                again = functools.partial(_activation_of, mlp, outputs, args, kwargs)
                dropped.offer(dropped.ACTIVATION, inputs[0], again, source=outputs[0])

        self._hooks = [
            mlp.linear_fc1.register_forward_hook(after_the_first),
            mlp.linear_fc2.register_forward_pre_hook(before_the_second),
        ]

    def _stop_listening(self, mlp: Any, args: Any, output: Any) -> None:
        while self._hooks:
            self._hooks.pop().remove()


class _StandIn(nn.Module):
    """Has a layer's attributes, and runs a function in its place."""

    def __init__(self, layer: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(_layer=layer, forward=function)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_layer"], name)


def _activation_of(mlp: Any, first_outputs: Any, args: Any, kwargs: Any) -> Tensor:
    """Run the MLP from its first layer's outputs to its second layer's input, with no GEMM."""

    def stop(activation: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
        raise _ActivatedError(activation)

    stand_ins = {
        "linear_fc1": _StandIn(mlp.linear_fc1, lambda *args, **kwargs: first_outputs),
        "linear_fc2": _StandIn(mlp.linear_fc2, stop),
    }
    try:
        with overriding(mlp._modules, stand_ins):
            type(mlp).forward(mlp, *args, **kwargs)
    except _ActivatedError as activated:
        return activated.args[0]
    raise AssertionError(f"{type(mlp).__name__} has not called its linear_fc2 again.")
