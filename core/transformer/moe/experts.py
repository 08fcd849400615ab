"""Megatron's experts, grouped and sequential, on our grouped GEMMs."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from megatron.core.transformer.moe.experts import TEGroupedMLP
from torch import Tensor

from megatron_npu import compat
from megatron_npu.core.transformer.moe import grouped_gemm_util
from megatron_npu.layers.gelu import use_exact_gelu
from megatron_npu.layers.grouped_linear import bias_of_rows
from megatron_npu.ops.groups import Groups
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe.experts import GroupedMLP, SequentialMLP


def experts_init(
    original: Callable[..., None],
    self: TEGroupedMLP | SequentialMLP,
    num_local_experts: int,
    config: TransformerConfig,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Build experts without two fusions that they refuse, and that are on by default for GPT-2."""
    if config.add_bias_linear or config.activation_func is F.gelu:
        config = copy.copy(config)
        config.bias_dropout_fusion = False
        if config.activation_func is F.gelu:
            config.bias_activation_fusion = False
    original(self, num_local_experts, config, *args, **kwargs)


def grouped_init(
    original: Callable[..., None], self: TEGroupedMLP, *args: Any, **kwargs: Any
) -> None:
    """Build grouped experts as `experts_init` does, and choose their GELU, as they hold no MLP."""
    experts_init(original, self, *args, **kwargs)
    use_exact_gelu(self)


def apply_bias(
    intermediate_parallel: Tensor,
    bias_parallel: list[Tensor] | None,
    tokens_per_expert: Groups | Tensor | list[int],
    permuted_probs: Tensor,
) -> Tensor:
    """Add to each row its expert's bias, times the row's probability."""
    rows = intermediate_parallel
    if bias_parallel is None:
        return rows
    bias = bias_of_rows(bias_parallel, Groups.of(tokens_per_expert, rows.device), len(rows))
    return (rows + bias * permuted_probs.reshape(-1, 1)).to(rows.dtype)


def local_init(original: Callable[..., None], self: GroupedMLP, *args: Any, **kwargs: Any) -> None:
    """Build the grouped experts of `--transformer-impl local`, and choose their GELU."""
    original(self, *args, **kwargs)
    use_exact_gelu(self)


def local_forward(original: Callable[..., Any], self: GroupedMLP, *args: Any, **kwargs: Any) -> Any:
    """Run those experts, with the fused grouped GEMM if their config allows it."""
    with grouped_gemm_util.fusing(options.fuses(self.config, "grouped_matmul")):
        return original(self, *args, **kwargs)


def patch(patcher: Patcher) -> None:
    module = "megatron.core.transformer.moe.experts"
    patcher.wrap(
        f"{module}.SequentialMLP.__init__",
        experts_init,
        why="Experts with GELU or biases train under the default flags",
    )
    patcher.wrap(
        f"{module}.TEGroupedMLP.__init__",
        grouped_init,
        why="Grouped experts with GELU or biases train under the default flags, on the exact GELU",
    )
    patcher.rebind(
        f"{module}.TEGroupedMLP._apply_bias",
        staticmethod(apply_bias),
        why="Add the experts' biases without a loop over them",
        releases=Releases(since="0.15"),
    )
    patcher.wrap(
        f"{module}.GroupedMLP.__init__",
        local_init,
        why="On an NPU F.gelu silently computes the tanh form",
        releases=compat.LOCAL_LAYERS_GROUP_EXPERTS,
    )
    patcher.wrap(
        f"{module}.GroupedMLP.forward",
        local_forward,
        why="Local grouped experts without the package grouped_gemm",
        releases=compat.LOCAL_LAYERS_GROUP_EXPERTS,
    )
