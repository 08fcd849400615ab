"""LayerNorm and RMSNorm on our operators, chosen and configured by a TransformerConfig."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from megatron_npu.errors import UnsupportedError
from megatron_npu.layers import dropped
from megatron_npu.ops.layer_norm import layer_norm
from megatron_npu.ops.rms_norm import rms_norm
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig

OF_A_NORM = "belongs_to_a_norm"


def parameter_device(config: TransformerConfig) -> str | int:
    """Return the device on which a module creates its parameters."""
    return "cpu" if config.use_cpu_initialization else torch.cuda.current_device()


def is_fused(config: TransformerConfig) -> bool:
    """Whether the config allows the fused operator of the norm that it names."""
    return options.fuses(config, "rms_norm" if config.normalization == "RMSNorm" else "layer_norm")


def norm_parameters(
    config: TransformerConfig, size: int
) -> tuple[nn.Parameter, nn.Parameter | None]:
    """Create a norm's weight and, unless it is an RMSNorm, its bias."""
    if config.normalization not in ("LayerNorm", "RMSNorm"):
        raise UnsupportedError(
            f"normalization must be LayerNorm or RMSNorm, not {config.normalization!r}."
        )

    def parameter(fill: float, **tags: bool) -> nn.Parameter:
        device, dtype = parameter_device(config), config.params_dtype
        result = nn.Parameter(torch.full((size,), fill, device=device, dtype=dtype))
        # Under sequence parallelism a rank sees some positions, so Megatron sums the gradients.
        tags |= {"sequence_parallel": config.sequence_parallel, OF_A_NORM: True}
        for name, tag in tags.items():
            setattr(result, name, tag)
        return result

    gain = 0.0 if config.layernorm_zero_centered_gamma else 1.0
    if config.normalization == "RMSNorm":
        return parameter(gain, is_rmsnorm_weight=True), None
    return parameter(gain), parameter(0.0)


def normalize(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, *, zero_centered: bool, fused: bool
) -> Tensor:
    """Apply LayerNorm, or RMSNorm if there is no bias.

    With `zero_centered` the gain is 1 + `weight`.
    """
    compute = functools.partial(_normalized, x, weight, bias, eps, zero_centered, fused)
    output = compute()
    dropped.offer(dropped.NORM, output, compute, source=x)
    return output


def _normalized(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool, fused: bool
) -> Tensor:
    if x.element_size() > weight.element_size():  # an fp32 residual stream in a 16-bit model
        x = x.to(weight.dtype)
    dtype = x.dtype
    if zero_centered:  # in fp32, since 1 + w in 16 bits rounds a small w away
        x, weight = x.float(), weight.float() + 1
        bias = None if bias is None else bias.float()
    if bias is None:
        return rms_norm(x, weight, eps, fused=fused).to(dtype)
    return layer_norm(x.to(weight.dtype), weight, bias, eps, fused=fused).to(dtype)


class _Configured(nn.Module):
    """A mixin that gives one of torch's norms its parameters and its operator from a config."""

    bias: Any
    eps: Any
    returns_residual = False

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps=eps, device="meta")
        self.weight, self.bias = norm_parameters(config, hidden_size)
        self.sequence_parallel = config.sequence_parallel
        self.zero_centered_gamma = config.layernorm_zero_centered_gamma
        self.fused = is_fused(config)
        self.eps = eps

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0.0 if getattr(self, "zero_centered_gamma", False) else 1.0)
        if (bias := getattr(self, "bias", None)) is not None:
            nn.init.zeros_(bias)

    def forward(self, x: Tensor) -> Tensor:
        centered = self.zero_centered_gamma
        return normalize(
            x, self.weight, self.bias, self.eps, zero_centered=centered, fused=self.fused
        )


class LayerNorm(_Configured, nn.LayerNorm):
    """A `torch.nn.LayerNorm` that follows a TransformerConfig."""


class RMSNorm(_Configured, nn.RMSNorm):
    """A `torch.nn.RMSNorm` that follows a TransformerConfig."""


class Norm:
    """Builds the norm that `config.normalization` names, where a layer spec expects a class.

    Further arguments are ignored, because they repeat what the config says.
    """

    classes: ClassVar[tuple[type, type]] = (LayerNorm, RMSNorm)

    def __new__(
        cls,
        config: TransformerConfig,
        hidden_size: int,
        eps: float = 1e-5,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        layer_norm_class, rms_norm_class = cls.classes
        chosen = rms_norm_class if config.normalization == "RMSNorm" else layer_norm_class
        return chosen(config, hidden_size, eps)
