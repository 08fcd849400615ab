"""A stage's layers: how many there are, and the work that they share in a forward pass."""

from collections.abc import Callable
from typing import Any

from megatron.core import parallel_state

from megatron_npu.errors import OptionError
from megatron_npu.ops.cache import one_forward_pass
from megatron_npu.patching import Patcher
from megatron_npu.settings import options

# Megatron's other ways to place layers, as a config and as the command line name them.
_OTHER_PLACEMENTS = (
    "account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split "
    "decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers "
    "num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage "
    "num_layers_per_virtual_pipeline_stage num_virtual_stages_per_pipeline_rank "
    "pipeline_model_parallel_layout virtual_pipeline_model_parallel_size"
)


def check_num_layer_list(settings: Any) -> None:
    """Check a config, or the parsed arguments."""
    if (counts := options.value(settings, "num_layer_list")) is None:
        return
    stages, layers = settings.pipeline_model_parallel_size, settings.num_layers
    if len(counts) != stages or sum(counts) != layers:
        raise OptionError(
            f"num_layer_list {counts} must have an entry for each of the {stages} pipeline stages, "
            f"and they must add up to the {layers} layers."
        )
    for name in _OTHER_PLACEMENTS.split():
        if getattr(settings, name, None):
            raise OptionError(f"num_layer_list and {name} both place the layers. Use one of them.")


def _layers_of_stage(
    measure: Callable[[list[int], int], int],
    original: Callable[..., int],
    config: Any,
    *args: Any,
    **kwargs: Any,
) -> int:
    if (counts := options.value(config, "num_layer_list")) is None:
        return original(config, *args, **kwargs)
    stage = args[1] if len(args) > 1 else kwargs.get("pp_rank")  # after vp_stage, since 0.15
    if stage is None:
        stage = parallel_state.get_pipeline_model_parallel_rank()
    return measure(counts, stage)


def get_num_layers_to_build(
    original: Callable[..., int], config: Any, *args: Any, **kwargs: Any
) -> int:
    return _layers_of_stage(lambda counts, stage: counts[stage], original, config, *args, **kwargs)


def get_transformer_layer_offset(
    original: Callable[..., int], config: Any, *args: Any, **kwargs: Any
) -> int:
    return _layers_of_stage(
        lambda counts, stage: sum(counts[:stage]), original, config, *args, **kwargs
    )


def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with one_forward_pass():
        return original(*args, **kwargs)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.transformer.transformer_block.TransformerBlock.forward",
        forward,
        why="Layers share what they read from masks and lengths, in inference mode too",
    )
    for module, wrapper in (
        ("transformer_block", get_num_layers_to_build),
        ("transformer_layer", get_transformer_layer_offset),
    ):
        target = f"megatron.core.transformer.{module}.{wrapper.__name__}"
        patcher.wrap(target, wrapper, why="Uneven pipeline stages by --num-layer-list")
