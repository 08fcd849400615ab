"""A GPT that is asked only for its loss runs its output layer and cross entropy as one."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, mappings
from torch import Tensor

from megatron_npu.core.models.gpt.logits import mask_padding
from megatron_npu.core.parallel_state import tensor_parallel_group
from megatron_npu.ops.linear_cross_entropy import linear_cross_entropy
from megatron_npu.ops.main_grad import main_grad_of
from megatron_npu.patching import Patcher, shadowing
from megatron_npu.patching.signatures import taken_by
from megatron_npu.settings import options

# Whatever of these is set reads the logits, or changes them.
_OTHER_ARGUMENTS = ("inference_context", "inference_params", "output_processor")
_OTHER_FIELDS = ("config_logger_dir", "defer_embedding_wgrad_compute", "mtp_num_layers", "use_mup")
_OTHER_OUTPUT = ("gather_output", "output_dtype", "_backward_hooks")
_METHODS_ON_THE_WAY = (
    "_postprocess",
    "_scale_logits",
    "compute_language_model_loss",
    "vocab_parallel_cross_entropy",
)

_PLAIN_WEIGHTS = (torch.nn.Parameter, Tensor)  # FSDP1 shows views of its flat parameter

_signature = functools.cache(inspect.signature)


class _Operands(NamedTuple):
    """Travels from the output layer to the loss in the place of the logits."""

    hidden_states: Tensor
    weight: Tensor


def forward(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if not _only_the_loss_reads_logits(self, _signature(original).bind(self, *args, **kwargs)):
        return original(self, *args, **kwargs)
    layer = self.output_layer
    with (
        shadowing(layer, forward=functools.partial(_defer, layer)),
        shadowing(self, compute_language_model_loss=functools.partial(_loss, layer)),
    ):
        return original(self, *args, **kwargs)


def _defer(
    layer: Any, input_: Tensor, weight: Tensor | None = None, **defaults: Any
) -> tuple[_Operands, None]:
    return _Operands(input_, layer.weight if weight is None else weight), None


def _loss(layer: Any, labels: Tensor, logits: _Operands) -> Tensor:
    group, valid = tensor_parallel_group(layer), layer.config.valid_vocab_size
    return fused_loss(*logits, labels, group, layer.sequence_parallel, valid)


def fused_loss(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    group: Any,
    sequence_parallel: bool,
    valid_vocab_size: int | None = None,
) -> Tensor:
    if sequence_parallel:
        x = mappings.gather_from_sequence_parallel_region(x, group=group)
    else:
        copy = mappings.copy_to_tensor_model_parallel_region
        x = copy(x, **taken_by(copy, group=group))
    return linear_cross_entropy(x, weight, labels.t(), group, valid_vocab_size).t().contiguous()


def _only_the_loss_reads_logits(model: Any, call: inspect.BoundArguments) -> bool:
    given = call.arguments
    return (
        model.post_process
        and given.get("labels") is not None
        and options.fuses(model.config, "cross_entropy")
        and not given.get("runtime_gather_output")
        and all(given.get(name) is None for name in _OTHER_ARGUMENTS)
        and not any(getattr(model.config, name, None) for name in _OTHER_FIELDS)
        and all(_is_megatrons(model, name) for name in _METHODS_ON_THE_WAY)
        and _has_a_plain_output_layer(model)
        and not torch.is_autocast_enabled(given["labels"].device.type)
        and not _logits_are_observed()
    )


def _is_megatrons(module: Any, name: str) -> bool:
    """By where a method's code lives: `functools.wraps` disguises a host's wrapper otherwise."""
    if not hasattr(module, name):
        return True
    method = getattr(module, name)
    function = method.func if isinstance(method, functools.partial) else method
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith(("megatron.core.", "megatron_npu."))


def _has_a_plain_output_layer(model: Any) -> bool:
    layer, is_tied = model.output_layer, model.share_embeddings_and_output_weights
    weight: Any = (
        model.shared_embedding_or_output_weight() if is_tied else getattr(layer, "weight", None)
    )
    if type(layer) is not ColumnParallelLinear or type(weight) not in _PLAIN_WEIGHTS:
        return False
    # Outside Megatron's DDP, the layer's own way to `main_grad` is the only one.
    needs_megatron = layer.gradient_accumulation_fusion and main_grad_of(weight) is None
    return (
        _is_megatrons(layer, "forward")
        and layer.bias is None
        and not any(getattr(layer, name, None) for name in _OTHER_OUTPUT)
        and {*layer._forward_hooks.values()} <= {mask_padding}
        and not torch.nn.modules.module._global_forward_hooks
        and getattr(layer, "gtp_remat_size", 1) == 1
        and not (needs_megatron and weight.requires_grad and torch.is_grad_enabled())
    )


def _logits_are_observed() -> bool:
    observation = sys.modules.get("megatron.core.tensor_observation")
    return observation is not None and observation.is_observing_tensor("output_logits")


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.models.gpt.gpt_model.GPTModel.forward",
        forward,
        why="The output layer and the loss run fused, in chunks of the vocabulary",
    )
