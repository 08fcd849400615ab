"""The option `ae_float32`, which keeps the autoencoder `ae` of a 16-bit model in fp32."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from megatron_npu.patching import overriding
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module


@contextmanager
def left_out(wrapper: Float16Module, config: TransformerConfig, model: Any) -> Iterator[None]:
    """Hide a model's autoencoder while `wrapper` casts the rest, if the option is on.

    The wrapper then casts no input either, because the inputs go to the autoencoder first.
    """
    if not (options.value(config, "ae_float32") and model._modules.get("ae")):
        yield
        return
    with overriding(model._modules, {"ae": None}):
        yield
    model.ae.float()
    wrapper.float16_convertor = lambda inputs: inputs
