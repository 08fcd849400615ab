"""Megatron's grouped experts, on our grouped products."""

import copy
from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch.nn.functional as F
from megatron.core.transformer.moe.experts import TEGroupedMLP
from torch import Tensor

from megatron_npu.core.extensions.transformer_engine.grouped_linear import bias_of_rows
from megatron_npu.core.transformer.mlp import mlp_init
from megatron_npu.ops.grouped_matmul import grouped_matmul
from megatron_npu.ops.groups import Groups
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases
from megatron_npu.settings import options

_is_fused = ContextVar("is_fused", default=True)


def experts_init(
    original: Callable[..., None],
    self: Any,
    num_local_experts: int,
    config: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Megatron's experts refuse two fusions that its command line turns on for GPT-2's layers."""
    if config.add_bias_linear or config.activation_func is F.gelu:
        config = copy.copy(config)
        config.bias_dropout_fusion = False
        if config.activation_func is F.gelu:
            config.bias_activation_fusion = False
    original(self, num_local_experts, config, *args, **kwargs)


def apply_bias(
    self: Any, output: Tensor, biases: list[Tensor] | None, tokens_per_expert: Any, probs: Tensor
) -> Tensor:
    if biases is None:
        return output
    bias = bias_of_rows(biases, Groups.of(tokens_per_expert, output.device), len(output))
    return (output + bias * probs).to(output.dtype)


def row_forward(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    output, bias = original(self, *args, **kwargs)
    # A sequential expert adds its bias in place, which autograd forbids on this view.
    return output.clone() if self.is_expert and bias is not None else output, bias


def gmm(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool = False) -> Tensor:
    """The function of the package grouped_gemm on which `local` grouped experts run."""
    groups = Groups.of(batch_sizes, a.device)
    return grouped_matmul(a, b.mT if trans_b else b, groups, fused=_is_fused.get())


def local_forward(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    _is_fused.set(options.fuses(self.config, "grouped_matmul"))  # gmm is not told of the config
    return original(self, *args, **kwargs)


def patch(patcher: Patcher) -> None:
    package = "megatron.core.transformer.moe"
    for experts in ("TEGroupedMLP", "SequentialMLP"):
        why = "Experts with GELU or biases train under the default flags"
        patcher.wrap(f"{package}.experts.{experts}.__init__", experts_init, why=why)
    why = "On an NPU F.gelu silently computes the tanh form"
    patcher.wrap(f"{package}.experts.TEGroupedMLP.__init__", mlp_init, why=why)
    patcher.apply(
        f"{package}.experts.TEGroupedMLP._apply_bias",
        "replace",
        lambda: patcher.assign(TEGroupedMLP, "_apply_bias", apply_bias),  # static before 0.20
        why="Add the experts' biases without a loop over them",
        releases=Releases(since="0.15"),
    )
    patcher.wrap(
        "megatron.core.tensor_parallel.layers.RowParallelLinear.forward",
        row_forward,
        why="Sequential experts with biases fail in autograd",
        releases=Releases(since="0.15"),
    )

    local = Releases(before="0.17")
    patcher.wrap(f"{package}.experts.GroupedMLP.__init__", mlp_init, why=why, releases=local)
    why = "Local grouped experts without the package grouped_gemm"
    library = SimpleNamespace(ops=SimpleNamespace(gmm=gmm))
    names = {"grouped_gemm": library, "ops": library.ops}
    patcher.add(f"{package}.grouped_gemm_util", names, why=why, releases=local)
    patcher.wrap(f"{package}.experts.GroupedMLP.forward", local_forward, why=why, releases=local)
