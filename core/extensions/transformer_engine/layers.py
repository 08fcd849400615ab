"""Layers with the names, parameters, order and attributes of Transformer Engine's (TE's).

The linear layers are Megatron's own underneath. To checkpoints and to LoRA libraries they look like
TE's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron.core.tensor_parallel.random import get_data_parallel_rng_tracker_name
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from megatron_npu import compat
from megatron_npu.core.transformer.dot_product_attention import DotProductAttention
from megatron_npu.errors import UnsupportedError
from megatron_npu.layers import norms
from megatron_npu.layers.attention_mask import Masking, Scores, read_mask
from megatron_npu.layers.extra_state import ExtraState
from megatron_npu.ops.delayed import DelayedWork
from megatron_npu.settings.options import get

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig


class LayerNorm(ExtraState, norms.LayerNorm):
    """LayerNorm with TE's checkpoint keys."""


class RMSNorm(ExtraState, norms.RMSNorm):
    """RMSNorm with TE's checkpoint keys."""


class TENorm(norms.Norm):
    """Builds whichever of the two norms the config names."""

    classes = (LayerNorm, RMSNorm)


def _describe(layer: Any, parallel_mode: str | None) -> None:
    """Set the attributes that code written for TE's linear layers reads."""
    layer.out_features, layer.in_features = layer.weight.shape
    layer.parallel_mode = parallel_mode
    layer.use_bias = layer.bias is not None
    layer.return_bias = layer.te_return_bias = layer.skip_bias_add and layer.use_bias
    layer.tp_size = 1
    if parallel_mode and torch.distributed.is_initialized():
        layer.tp_group = layer._tp_group = compat.tensor_parallel_group(layer)
        layer.tp_size = layer.tp_group.size()


def _mark_as_replicated(parameter: Any, config: TransformerConfig) -> None:
    """Set the attributes by which Megatron decides over which ranks to sum a gradient."""
    parameter.allreduce = True
    parameter.sequence_parallel = config.sequence_parallel
    parameter.tensor_model_parallel = False


class TELinear(ExtraState):
    """A linear layer that every tensor-parallel rank holds whole.

    As in Megatron, it is also the base of the column- and row-parallel layers, and hosts find all
    three by it. Those pass it no arguments, and build their own weights.
    """

    is_replicated, is_expert = True, False

    def __init__(self, *sizes: int, **settings: Any) -> None:
        super().__init__()
        if sizes or settings:
            self._build(*sizes, **settings)

    def _build(
        self,
        input_size: int,
        output_size: int,
        *,
        parallel_mode: str | None,
        config: TransformerConfig,
        init_method: Callable[[Tensor], Any],
        bias: bool,
        skip_bias_add: bool,
        **placement: Any,
    ) -> None:
        if parallel_mode not in ("duplicated", None):
            raise UnsupportedError(
                f"For parallel_mode={parallel_mode!r}, build a TEColumnParallelLinear or a "
                "TERowParallelLinear."
            )
        self.config, self.skip_bias_add = config, skip_bias_add
        like = {"device": norms.parameter_device(config), "dtype": config.params_dtype}
        self.weight = nn.Parameter(torch.empty(output_size, input_size, **like))
        self.bias = nn.Parameter(torch.zeros(output_size, **like)) if bias else None
        if config.perform_initialization:
            # This stream of random numbers is the same on every tensor rank.
            tracker = tensor_parallel.get_cuda_rng_tracker()
            name = get_data_parallel_rng_tracker_name()
            with nullcontext() if config.use_cpu_initialization else tracker.fork(name):
                init_method(self.weight)
        for parameter in self.parameters():
            _mark_as_replicated(parameter, config)
        _describe(self, None)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.skip_bias_add:
            return F.linear(x, self.weight), self.bias
        return F.linear(x, self.weight, self.bias), None

    def backward_dw(self) -> None:
        """Nothing is left to do, since autograd computes this weight's gradient with the rest."""

    def sharded_state_dict(
        self,
        prefix: str = "",
        sharded_offsets: tuple[Any, ...] = (),
        metadata: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Describe the weights as replicas. A host's adapter does not pass on the tensor group."""
        state = self.state_dict(keep_vars=True)
        replicas = (metadata or {}).get("dp_cp_group")
        replicas = replicas or parallel_state.get_data_parallel_group(with_context_parallel=True)
        groups = compat.sharding_keywords(
            make_sharded_tensors_for_checkpoint, compat.tensor_parallel_group(self), replicas
        )
        return make_sharded_tensors_for_checkpoint(state, prefix, None, sharded_offsets, **groups)


class _DelaysWeightGradient(nn.Module):
    """For Megatron's linear layers: under `delay_wgrad_compute`, `backward_dw` has that GEMM."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._delayed = DelayedWork()

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A gathered input lies in a buffer that the next layer reuses. Megatron already hides that
        # layer's reduce-scatter behind the GEMM.
        gathers = self.sequence_parallel and self.parallel_mode == "column"
        is_delayed = bool(get(self.config, "delay_wgrad_compute")) and not gathers
        if self.weight is not None:
            self._delayed.accept([self.weight], is_delayed)
        return super().forward(*args, **kwargs)

    def backward_dw(self) -> None:
        """Compute the weight's gradient that backward has delayed."""
        self._delayed.run()


class TEColumnParallelLinear(_DelaysWeightGradient, ColumnParallelLinear, TELinear):
    """Megatron's column-parallel linear layer, with TE's attributes."""

    is_replicated = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _describe(self, "column")


class TERowParallelLinear(_DelaysWeightGradient, RowParallelLinear, TELinear):
    """Megatron's row-parallel linear layer, with TE's attributes."""

    is_replicated = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _describe(self, "row")


class TELayerNormColumnParallelLinear(_DelaysWeightGradient, ColumnParallelLinear):
    """A norm and the column-parallel linear layer after it, as one module."""

    def __init__(
        self, input_size: int, output_size: int, *, config: TransformerConfig, **kwargs: Any
    ) -> None:
        super().__init__(input_size, output_size, config=config, **kwargs)
        self.layer_norm_weight, self.layer_norm_bias = norms.norm_parameters(config, input_size)
        # The norm's parameters come first, as in TE: optimizer state is saved by position.
        for name in ("weight", "bias"):
            self._parameters[name] = self._parameters.pop(name)
        self.normalization, self.eps = config.normalization, config.layernorm_epsilon
        self.zero_centered_gamma = config.layernorm_zero_centered_gamma
        self.return_layernorm_output = self.return_layernorm_output_gathered = False
        self.fused_norm = norms.is_fused(config)
        _describe(self, "column")

    def forward(self, x: Tensor) -> tuple[Any, ...]:
        """Return the output and the bias, and the norm's output if `return_layernorm_output`."""
        normalized = norms.normalize(
            x,
            self.layer_norm_weight,
            self.layer_norm_bias,
            self.eps,
            zero_centered=self.zero_centered_gamma,
            fused=self.fused_norm,
        )
        output, bias = super().forward(normalized)
        if not self.return_layernorm_output:
            return output, bias
        if self.return_layernorm_output_gathered and self.sequence_parallel:
            normalized = tensor_parallel.gather_from_sequence_parallel_region(
                normalized, group=self.tp_group
            )
        # The two shapes in which Megatron passes TE's results on.
        return (output, bias, normalized) if self.te_return_bias else ((output, normalized), None)


class TEDotProductAttention(ExtraState, DotProductAttention):
    """Our attention, with TE's checkpoint keys and TE's reading of masks."""

    def masking(
        self, mask: Tensor | tuple[Tensor, Tensor] | None, scores: Scores, causal: bool
    ) -> Masking:
        """Keep a causal layer causal whatever the mask, as TE does, but also heed the mask."""
        if isinstance(mask, tuple):  # cross attention: the padding of the queries and of the keys
            mask = mask[1]
        # Hosts pass their tokenizer's [batch, keys] mask, which shows where True and TE ignores.
        if causal and mask is not None and mask.shape in scores.shapes_of_tokens:
            mask = None
        return read_mask(mask, scores, causal=causal, reader=self)


def transformer_impl(models: Iterable[nn.Module]) -> str | None:
    """Return the `--transformer-impl` whose layers these models have, or None for neither."""
    kinds = {type(module) for model in models for module in model.modules()}
    if any(issubclass(kind, TEDotProductAttention) for kind in kinds):
        return "transformer_engine"
    return "local" if any(issubclass(kind, DotProductAttention) for kind in kinds) else None
