"""`use_mc2`: the sequence-parallel linear layers, each product fused with its collective."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.parallel_state import tensor_parallel_group
from megatron_npu.log import notice
from megatron_npu.ops.matmul_collectives import all_gather, all_gather_matmul, matmul_reduce_scatter
from megatron_npu.patching import Patcher
from megatron_npu.settings import options
from megatron_npu.stubs.weight_gradient import wgrad_gemm_accum_fp32


def check_mc2(config: Any) -> None:
    """MC2 changes only speed, so where it cannot apply it is ignored, with a notice."""
    can_apply = config.sequence_parallel and options.value(config, "optimization_level") >= 2
    if options.value(config, "use_mc2") and not can_apply:
        notice("use_mc2 is ignored: it needs sequence parallelism and optimization level 2.")


def _is_allowed(config: Any) -> bool:
    is_on = options.value(config, "use_mc2") and options.fuses(config, "mc2")
    return is_on and options.value(config, "optimization_level") >= 2


def _applies(layer: Any) -> bool:
    if not _is_allowed(layer.config):
        return False
    # Experts do not communicate here, and Atlas A2 allows MC2 on one communicator only.
    is_special = (
        layer.is_expert or layer.explicit_expert_comm or getattr(layer, "output_dtype", None)
    )
    is_plain = layer.sequence_parallel and layer.weight is not None and not is_special
    return is_plain and not torch.is_autocast_enabled()


def _weight_gradient(layer: Any, inputs: Tensor, grads: Tensor) -> Tensor | None:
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
    """Saves this rank's part of the input, and gathers it again in backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: Any) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.layer = layer
        return all_gather_matmul(x, weight.t(), tensor_parallel_group(layer))[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight), group = ctx.saved_tensors, tensor_parallel_group(ctx.layer)
        grad_x = matmul_reduce_scatter(grad, weight, group)
        if x is None:
            return grad_x, None, None
        return grad_x, _weight_gradient(ctx.layer, all_gather(x, group), grad), None


class _MultiplyThenScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: Any) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.layer = layer
        return matmul_reduce_scatter(x, weight.t(), tensor_parallel_group(layer))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight), group = ctx.saved_tensors, tensor_parallel_group(ctx.layer)
        grad_x, whole = all_gather_matmul(grad, weight, group, keep_gathered=x is not None)
        return grad_x, None if whole is None else _weight_gradient(ctx.layer, x, whole), None


def _linear(function: Any, layer: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    # The sequence is the first dimension, so the rows of the ranks follow one another.
    output = function.apply(x.flatten(0, -2), layer.weight, layer)
    output = output.view(-1, *x.shape[1:-1], output.shape[-1])
    if layer.skip_bias_add or layer.bias is None:
        return output, layer.bias
    return output + layer.bias, None  # the kernels take no bias


def column_forward(
    original: Callable[..., Any], self: Any, input_: Tensor, *args: Any, **kwargs: Any
) -> Any:
    # A caller that passes more, as for the output layer, wants more than a product.
    is_plain_call = all(extra is None for extra in (*args, *kwargs.values()))
    if _applies(self) and is_plain_call and not (self.gather_output or self.disable_grad_reduce):
        return _linear(_GatherThenMultiply, self, input_)
    return original(self, input_, *args, **kwargs)


def row_forward(original: Callable[..., Any], self: Any, input_: Tensor) -> Any:
    return _linear(_MultiplyThenScatter, self, input_) if _applies(self) else original(self, input_)


def patch(patcher: Patcher) -> None:
    for layer, forward in (("Column", column_forward), ("Row", row_forward)):
        patcher.wrap(
            f"megatron.core.tensor_parallel.layers.{layer}ParallelLinear.forward",
            forward,
            why="--use-mc2 fuses the product with its collective",
        )
