"""MC2: a sequence-parallel linear layer's GEMM fused with its collective.

`tp_comm_overlap` turns it on where Ascend supports it, and `use_mc2` wherever the kernels apply.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu import compat
from megatron_npu.layers.gathers import Gather
from megatron_npu.log import notice
from megatron_npu.ops.matmul_collectives import (
    all_gather_matmul,
    is_atlas_a3,
    matmul_reduce_scatter,
)
from megatron_npu.settings import options
from megatron_npu.stubs.weight_gradient import wgrad_gemm_accum_fp32

if TYPE_CHECKING:
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer import TransformerConfig


def warn_if_idle(config: TransformerConfig) -> None:
    """Say so if MC2 is asked for and cannot apply. It changes only speed, so that is no error."""
    can_apply = config.sequence_parallel and options.value(config, "optimization_level") >= 2
    if options.value(config, "use_mc2"):
        if not can_apply:
            notice("use_mc2 is ignored: it needs sequence parallelism and optimization level 2.")
    elif config.tp_comm_overlap and not can_apply:
        notice(
            "tp_comm_overlap is ignored: it needs sequence parallelism and optimization level 2."
        )


def _is_allowed(config: TransformerConfig) -> bool:
    is_on = options.value(config, "use_mc2") or (config.tp_comm_overlap and _is_supported(config))
    is_allowed = options.fuses(config, "mc2") and options.value(config, "optimization_level") >= 2
    return is_on and is_allowed


def _is_supported(config: TransformerConfig) -> bool:
    """Whether Ascend supports MC2 for this model and this device, going by MindSpeed's manual."""
    if not (options.get(config, "num_moe_experts") or is_atlas_a3()):
        return True
    notice(
        "Tensor-parallel GEMMs are not overlapped, with the same results: Ascend supports MC2 "
        "neither for MoE models nor on Atlas 900 A3. Pass --use-mc2 to try it all the same."
    )
    return False


def applies(layer: ColumnParallelLinear | RowParallelLinear) -> bool:
    """Whether MC2 is on, and this layer does nothing but a GEMM and its collective."""
    if not _is_allowed(layer.config):
        return False
    # Experts do not communicate here, and Atlas A2 allows MC2 on one communicator only.
    if layer.is_expert or layer.explicit_expert_comm:
        return False
    if compat.newer_attribute(layer, "output_dtype") or torch.is_autocast_enabled():
        return False
    return layer.sequence_parallel and layer.weight is not None


def applies_to_column(layer: ColumnParallelLinear) -> bool:
    """The same for a column-parallel layer, which has two more ways to differ."""
    return applies(layer) and not (layer.gather_output or layer.disable_grad_reduce)


def _weight_gradient(
    layer: ColumnParallelLinear | RowParallelLinear, inputs: Tensor, grads: Tensor
) -> Tensor | None:
    """Return the weight's gradient, or add it to `main_grad` under accumulation fusion."""
    weight = layer.weight
    if not (layer.gradient_accumulation_fusion and hasattr(weight, "main_grad")):
        return grads.t() @ inputs
    wgrad_gemm_accum_fp32(inputs, grads, weight.main_grad)
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    # Megatron's DDP needs a gradient for its hook to run, and reads it only if the weight is tied.
    weight.grad_added_to_main_grad = True
    is_read = getattr(weight, "zero_out_wgrad", False)
    return torch.zeros_like(weight) if is_read else torch.empty_like(weight)


class _GatherThenMultiply(torch.autograd.Function):
    """The column-parallel GEMM. It saves this rank's input only, and gathers again in backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: ColumnParallelLinear) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.layer = layer
        return all_gather_matmul(x, weight.t(), compat.tensor_parallel_group(layer))[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight), group = ctx.saved_tensors, compat.tensor_parallel_group(ctx.layer)
        if x is None:
            return matmul_reduce_scatter(grad, weight, group), None, None
        # With two GEMMs, each hides a whole collective, which is more than a fused kernel can.
        gathering = Gather(x, group, overlap=True)
        summands, grad_x = grad @ weight, torch.empty_like(x)
        inputs = gathering.wait()
        scattering = dist.reduce_scatter_tensor(grad_x, summands, group=group, async_op=True)
        grad_weight = _weight_gradient(ctx.layer, inputs, grad)
        scattering.wait()
        return grad_x, grad_weight, None


class _MultiplyThenScatter(torch.autograd.Function):
    """The row-parallel GEMM. Its backward is a fused all-gather and GEMM."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: RowParallelLinear) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.layer = layer
        return matmul_reduce_scatter(x, weight.t(), compat.tensor_parallel_group(layer))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight), group = ctx.saved_tensors, compat.tensor_parallel_group(ctx.layer)
        grad_x, whole = all_gather_matmul(grad, weight, group, keep_gathered=x is not None)
        return grad_x, None if whole is None else _weight_gradient(ctx.layer, x, whole), None


def _linear(
    function: type[torch.autograd.Function],
    layer: ColumnParallelLinear | RowParallelLinear,
    x: Tensor,
) -> tuple[Tensor, Tensor | None]:
    # The sequence is the first dimension, so the rows of the ranks follow one another.
    output = function.apply(x.flatten(0, -2), layer.weight, layer)
    output = output.view(-1, *x.shape[1:-1], output.shape[-1])
    if layer.skip_bias_add or layer.bias is None:
        return output, layer.bias
    return output + layer.bias, None  # the kernels take no bias


def column_forward(layer: ColumnParallelLinear, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """All-gather the sequence and multiply. Return the output and the bias, as the layer does."""
    return _linear(_GatherThenMultiply, layer, x)


def row_forward(layer: RowParallelLinear, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Multiply and reduce-scatter. Return the output and the bias, as the layer does."""
    return _linear(_MultiplyThenScatter, layer, x)
