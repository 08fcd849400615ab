"""Run a GPT's output layer and cross entropy as one operator when only the loss is wanted.

The operator works through the vocabulary in chunks, so the full logits never exist. Megatron has no
seam between the two steps. So during the forward pass the output layer hands on its operands, and
the loss does the GEMM. That is safe only if nothing else reads or changes the logits, which most of
this module checks.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, mappings
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from megatron_npu import compat
from megatron_npu.features.logits import mask_padding, soft_cap
from megatron_npu.ops import usage
from megatron_npu.ops.linear_cross_entropy import CHUNK, linear_cross_entropy
from megatron_npu.ops.main_grad import main_grad_of
from megatron_npu.ops.matmul_collectives import all_gather
from megatron_npu.patching import shadowing
from megatron_npu.settings import options
from megatron_npu.settings.replaced import foreign_home

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig


# If one of these arguments or config fields is set, something else reads or changes the logits.
_OTHER_ARGUMENTS = ("inference_context", "inference_params", "output_processor")
_OTHER_FIELDS = ("config_logger_dir",)
_OTHER_MTP_FIELDS = ("mtp_kl_loss_weight", "mtp_loss_early_backward")
# The logits pass through these methods, which a host may have replaced.
_METHODS_ON_THE_WAY = (
    "_postprocess",
    "_scale_logits",
    "compute_language_model_loss",
    "vocab_parallel_cross_entropy",
)

_PLAIN_WEIGHTS = (torch.nn.Parameter, Tensor)  # FSDP1 shows views of its flat parameter

_signature = functools.cache(inspect.signature)


class Operands(NamedTuple):
    """What the output layer hands to the loss in the place of the logits."""

    hidden_states: Tensor
    weight: Tensor
    layer: ColumnParallelLinear

    @torch.no_grad()
    def logits_in_chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield some positions at a time, with their logits in this rank's vocabulary."""
        x = self.hidden_states
        if self.layer.sequence_parallel:
            x = all_gather(x, compat.tensor_parallel_group(self.layer))
        length = max(CHUNK // (x.shape[1] * len(self.weight)), 1)
        for start in range(0, len(x), length):
            positions = slice(start, start + length)
            logits = x[positions] @ self.weight.t()
            if mask_padding in self.layer._forward_hooks.values():
                logits, _ = mask_padding(self.layer, (), (logits, None))
            yield positions, logits


def announce(forward: Callable[..., Any], model: GPTModel, *args: Any, **kwargs: Any) -> None:
    """Tell the summary, which is logged before the loss, whether this forward pass will fuse it."""
    if "cross_entropy" in usage.forms:
        return
    if _only_the_loss_reads_logits(model, _signature(forward).bind(model, *args, **kwargs)):
        usage.chosen("cross_entropy")


def run_model(forward: Callable[..., Any], model: GPTModel, *args: Any, **kwargs: Any) -> Any:
    """Call a model's method that ends in its loss, which is fused if this call allows it."""
    if not _only_the_loss_reads_logits(model, _signature(forward).bind(model, *args, **kwargs)):
        return forward(model, *args, **kwargs)
    layer = model.output_layer
    with (
        shadowing(layer, forward=functools.partial(_defer, layer)),
        shadowing(model, compute_language_model_loss=_loss),
    ):
        return forward(model, *args, **kwargs)


def _defer(
    layer: ColumnParallelLinear, input_: Tensor, weight: Tensor | None = None, **defaults: Any
) -> tuple[Operands, None]:
    return Operands(input_, layer.weight if weight is None else weight, layer), None


def _loss(labels: Tensor, logits: Operands) -> Tensor:
    x, weight, layer = logits
    group, valid = compat.tensor_parallel_group(layer), layer.config.valid_vocab_size
    cap = layer.config.output_logit_softcapping
    return loss_per_token(x, weight, labels, group, layer.sequence_parallel, valid, cap)


def loss_per_token(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    group: ProcessGroup,
    sequence_parallel: bool,
    valid_vocab_size: int | None = None,
    cap: float | None = None,
) -> Tensor:
    """Return the cross entropy [batch, positions] of hidden states `x` under `weight`."""
    if sequence_parallel:
        x = mappings.gather_from_sequence_parallel_region(x, group=group)
    else:
        x = compat.communicate(mappings.copy_to_tensor_model_parallel_region, x, group)
    losses = linear_cross_entropy(x, weight, labels.t(), group, valid_vocab_size, cap=cap)
    return losses.t().contiguous()


def _only_the_loss_reads_logits(model: GPTModel, call: inspect.BoundArguments) -> bool:
    given = call.arguments
    return (
        model.post_process
        and given.get("labels") is not None
        and options.fuses(model.config, "cross_entropy")
        and not given.get("runtime_gather_output")
        and all(given.get(name) is None for name in _OTHER_ARGUMENTS)
        and not any(getattr(model.config, name, None) for name in _OTHER_FIELDS)
        and _mtp_allows_it(model.config)
        and not compat.newer_attribute(model.config, "use_mup")
        and all(_is_megatrons(model, name) for name in _METHODS_ON_THE_WAY)
        and _has_a_plain_output_layer(model)
        and not torch.is_autocast_enabled(given["labels"].device.type)
        and not compat.logits_are_observed()
    )


def _mtp_allows_it(config: TransformerConfig) -> bool:
    """With multi-token prediction it is an option, since its metrics then take one more GEMM."""
    if not config.mtp_num_layers:
        return True
    needs_logits = any(getattr(config, name, None) for name in _OTHER_MTP_FIELDS)
    return options.value(config, "mtp_mem_efficient_logits") and not needs_logits


def _is_megatrons(module: nn.Module, name: str) -> bool:
    """Whether a method is Megatron's or ours, or does not exist."""
    if (method := getattr(module, name, None)) is None:
        return True
    function = method.func if isinstance(method, functools.partial) else method
    return inspect.isroutine(function) and not foreign_home(function)


def _has_a_plain_output_layer(model: GPTModel) -> bool:
    """Whether the output layer does nothing but the GEMM, so that skipping it loses nothing."""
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
        and not layer.gather_output
        and not compat.newer_attribute(layer, "output_dtype")
        and not layer._backward_hooks
        and all(hook in (soft_cap, mask_padding) for hook in layer._forward_hooks.values())
        and not torch.nn.modules.module._global_forward_hooks
        and compat.newer_attribute(layer, "gtp_remat_size") == 1
        and not (needs_megatron and weight.requires_grad and torch.is_grad_enabled())
    )
