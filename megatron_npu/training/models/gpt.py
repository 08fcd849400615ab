"""The spec of a GPT's multi-token prediction (MTP), for sparse and linear attention too."""

import importlib
from collections.abc import Callable
from typing import Any

from megatron_npu import compat
from megatron_npu.patching import Patcher, shadowing

_MODULE = "megatron.training.models.gpt"


def mtp_block_spec(
    original: Callable[..., Any], config: Any, transformer_layer_spec: Any, *args: Any, **kw: Any
) -> Any:
    """Give MTP a layer like the model's last. Megatron would build one of plain attention."""
    transformer = config.transformer
    if not (transformer.experimental_attention_variant and transformer.mtp_num_layers):
        return original(config, transformer_layer_spec, *args, **kw)
    layers = compat.variant_specs().get_transformer_layer_with_experimental_attention_variant_spec
    specs = layers(transformer)
    with shadowing(
        importlib.import_module(_MODULE), get_gpt_decoder_layer_specs=lambda *a, **k: specs
    ):
        return original(config, specs[-1], *args, **kw)


def patch_gpt_builder(patcher: Patcher) -> None:
    patcher.wrap(
        f"{_MODULE}.mtp_block_spec",
        mtp_block_spec,
        why="MTP beside sparse or linear attention would fail, or get another kind of layer",
        releases=compat.HAS_ATTENTION_VARIANTS,
    )
