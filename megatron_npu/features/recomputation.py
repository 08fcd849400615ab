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
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from megatron_npu.features import recomputed_layers
from megatron_npu.layers import dropped
from megatron_npu.log import notice
from megatron_npu.patching import overriding
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_layer import TransformerLayer


_KINDS = "dropped_kinds"  # an attribute of each layer that drops outputs


def add_to(layer: TransformerLayer, place: int) -> None:
    """Have a layer drop the outputs that its config names for the layer in this place, from 1."""
    kinds = {kind for kind in dropped.KINDS if _applies(layer.config, kind, place)}
    if not kinds:
        return
    setattr(layer, _KINDS, kinds)
    layer.register_forward_pre_hook(functools.partial(_begin, kinds))
    layer.register_forward_hook(_end, always_call=True)
    if dropped.ACTIVATION in kinds:
        for module in layer.modules():
            if isinstance(module, SharedExpertMLP) and layer.config.moe_shared_expert_overlap:
                notice(
                    "Under --moe-shared-expert-overlap the shared experts keep their activations, "
                    "despite --recompute-activation-function. The routed experts drop theirs."
                )
            elif isinstance(module, (MLP, TEGroupedMLP)):
                _Activation(module)
            elif type(module).__name__ == "GroupedMLP":
                notice(
                    "The grouped experts of --transformer-impl local keep their activations, "
                    "despite --recompute-activation-function. Leave that implementation out."
                )


def dropping_in(layer: TransformerLayer, part: Callable[..., Any]) -> Callable[..., Any]:
    """Have one part of a layer drop its outputs, for a schedule that runs each part as a node."""
    if not (kinds := getattr(layer, _KINDS, None)):
        return part

    def run(node: Any, *inputs: Any) -> Any:
        dropped.begin(kinds)
        needed: list[Tensor] = []  # by the later nodes
        try:
            outputs = part(node, *inputs)
            needed = [x for x in (*tree_leaves(outputs), *node.detached) if x is not None]
        finally:
            refill = dropped.end(needed)
        node.backward_func = functools.partial(_after, refill, node.backward_func)
        return outputs

    return run


def _after(refill: Callable[[], None], backward: Callable[..., Any], *args: Any) -> Any:
    refill()
    return backward(*args)


def _applies(config: TransformerConfig, kind: str, place: int) -> bool:
    """A count of layers starts after those that are recomputed whole, or in their MLP."""
    count = options.value(config, f"recompute_{kind}_num_layers")
    place -= recomputed_layers.first_layers(config)
    return options.value(config, f"recompute_{kind}") and (count is None or 0 < place <= count)


def _begin(kinds: set[str], layer: nn.Module, args: Any) -> None:
    dropped.begin(kinds)


def _end(layer: nn.Module, args: Any, output: Any) -> None:
    hidden_states = output[0] if isinstance(output, tuple) else output
    if hidden_states is None or hidden_states.grad_fn is None:
        dropped.end([])
        return
    refill = dropped.end([hidden_states])
    # A node's hooks run after its tensor's, by which FSDP gathers the layer's weights.
    hidden_states.grad_fn.register_prehook(lambda grads: refill())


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
