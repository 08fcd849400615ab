"""A layer gets its own `cp_comm_type`, and no weights named for the other kind of layer."""

from collections.abc import Callable
from typing import Any

from megatron_npu.errors import CheckpointError
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases

_NORM_NAMES = {
    "local": (
        "input_layernorm.weight",
        "pre_mlp_layernorm.weight",
        "self_attention.kv_layernorm.weight",
    ),
    "transformer_engine": (
        "self_attention.linear_qkv.layer_norm_weight",
        "self_attention.linear_kv_up_proj.layer_norm_weight",
        "mlp.linear_fc1.layer_norm_weight",
    ),
}


def load_from_state_dict(
    original: Callable[..., None],
    self: Any,
    state_dict: Any,
    prefix: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(self, state_dict, prefix, *args, **kwargs)  # its hooks may rename keys
    # Megatron retries a failed load with strict=False, which would leave these norms untrained.
    ours = dict(self.named_parameters())
    for impl, names in _NORM_NAMES.items():
        for name in names:
            if prefix + name in state_dict and name not in ours:
                raise CheckpointError(
                    f"These weights are named for {impl} layers ({prefix}{name}), and this model's "
                    f"are not. Pass --transformer-impl {impl}."
                )


def layer_init(
    original: Callable[..., None], self: Any, config: Any, *args: Any, **kwargs: Any
) -> None:
    named = config.cp_comm_type
    if isinstance(named, list):
        config.cp_comm_type = named[:1] + named
    try:
        original(self, config, *args, **kwargs)
    finally:
        config.cp_comm_type = named


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.transformer.transformer_layer.TransformerLayer.__init__",
        layer_init,
        why="Layers count from 1, and so read the next layer's entry of a cp_comm_type list",
        releases=Releases(before="0.17"),
    )
    patcher.wrap(
        "megatron.core.transformer.transformer_layer.TransformerLayer._load_from_state_dict",
        load_from_state_dict,
        why="A torch-format file loads only under the --transformer-impl that saved it",
    )
