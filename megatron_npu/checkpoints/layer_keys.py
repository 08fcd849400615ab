"""Where a torch_dist checkpoint keeps the tensors of a decoder layer.

While all layers are alike, Megatron stacks them: one key, such as
`decoder.layers.mlp.linear_fc1.weight`, names a tensor whose first axis counts the layers. Once
`--moe-layer-freq` or `--linear-attention-freq` mixes layers, each has keys of its own, such as
`decoder.layers.3.mlp.linear_fc1.weight`, and that axis is gone. A layer's experts are stacked
either way.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megatron_npu.checkpoints.formats.stored import Index


@dataclass(frozen=True)
class LayerPlace:
    """The start of a layer's keys, and its position among the layers that share those keys."""

    prefix: str
    index: Index
    counts: Index


def place_of_layer(args: Mapping[str, Any], layer: int) -> LayerPlace:
    """Say where a model with these arguments saves a layer. Layers count from 0."""
    # A list gives each layer its own keys even if it holds only ones.
    has_dense_layers = args.get("num_experts") and args.get("moe_layer_freq", 1) != 1
    if has_dense_layers or args.get("linear_attention_freq") not in (None, 1):
        return LayerPlace(f"decoder.layers.{layer}.", (), ())
    return LayerPlace("decoder.layers.", (layer,), (args["num_layers"],))
