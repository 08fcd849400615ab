"""The transformer layer: our options for it, its place in the pipeline and a check on loading."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron_npu import compat
from megatron_npu.errors import CheckpointError
from megatron_npu.features import recomputation, recomputed_layers, sublayers, uneven_stages
from megatron_npu.patching import Patcher, shadowing

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_layer import (
        TransformerLayer,
        TransformerLayerSubmodules,
    )


# The names that show under which --transformer-impl a layer's weights were saved.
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
    self: TransformerLayer,
    state_dict: dict[str, Any],
    prefix: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Load the layer's weights, and refuse those that another `--transformer-impl` saved."""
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


def submodules_init(
    original: Callable[..., None], self: TransformerLayerSubmodules, *args: Any, **kwargs: Any
) -> None:
    """Let a layer's spec name the classes of its post-norms."""
    for name in sublayers.POST_NORMS:
        if name in kwargs:
            setattr(self, name, kwargs.pop(name))
    original(self, *args, **kwargs)


def layer_init(
    original: Callable[..., None],
    self: TransformerLayer,
    config: TransformerConfig,
    submodules: TransformerLayerSubmodules,
    layer_number: int = 1,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Build the layer with its own entry of a `cp_comm_type` list, and then add our options."""
    comm_types = config.cp_comm_type
    if isinstance(comm_types, list) and compat.CP_COMM_TYPE_IS_OFF_BY_ONE:
        with shadowing(config, cp_comm_type=comm_types[:1] + comm_types):
            original(self, config, submodules, layer_number, *args, **kwargs)
    else:
        original(self, config, submodules, layer_number, *args, **kwargs)
    sublayers.add_dense_bias(self)
    sublayers.add_post_norms(self)
    sublayers.set_mla_epsilon(self)
    # The layer's own number counts those of the earlier stages too.
    vp_stage = compat.virtual_stage(kwargs.get("vp_stage"))
    place = recomputed_layers.place_of(config, layer_number, vp_stage)
    recomputed_layers.mark(self, place)
    recomputation.add_to(self, place)


def get_transformer_layer_offset(
    original: Callable[..., int],
    config: TransformerConfig,
    vp_stage: int | None = None,
    pp_rank: int | None = None,
) -> int:
    """Return how many layers precede a stage's first, by `num_layer_list` if that is set."""
    if uneven_stages.is_on(config):
        return uneven_stages.layers_before_stage(config, pp_rank)
    return original(config, **compat.stage_keywords(original, vp_stage, pp_rank))


def patch(patcher: Patcher) -> None:
    module = "megatron.core.transformer.transformer_layer"
    patcher.wrap(
        f"{module}.TransformerLayerSubmodules.__init__",
        submodules_init,
        why="A layer's spec may name the norms of --post-norm",
    )
    patcher.wrap(
        f"{module}.TransformerLayer.__init__",
        layer_init,
        why="--post-norm, --add-dense-bias, --recompute-norm and its like, and each layer's own "
        "entry of a cp_comm_type list",
    )
    patcher.wrap(
        f"{module}.TransformerLayer._load_from_state_dict",
        load_from_state_dict,
        why="A torch-format file loads only under the --transformer-impl that saved it",
    )
    patcher.wrap(
        f"{module}.get_transformer_layer_offset",
        get_transformer_layer_offset,
        why="Uneven pipeline stages by --num-layer-list",
    )
