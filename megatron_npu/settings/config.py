"""All our checks of a config."""

from typing import Any

from megatron.core.transformer.enums import AttnBackend

from megatron_npu.core.transformer.transformer_block import check_num_layer_list
from megatron_npu.errors import OptionError, check_all
from megatron_npu.settings import options
from megatron_npu.settings.attention import check_attention
from megatron_npu.settings.layers import check_architecture
from megatron_npu.settings.moe import check_moe
from megatron_npu.settings.unsupported import refuse_unsupported


def check_config(config: Any) -> None:
    """Refuse what is wrong, and put what may be spelt in several ways into one."""
    values = {name: options.value(config, name) for name in options.CONFIG_OPTIONS}
    vars(config).update(options.checked(values))
    check_all(
        (refuse_unsupported, config),
        (check_num_layer_list, config),
        (check_moe, config),
        (check_attention, config),
        (check_architecture, config),
        (_check_attention_backend, config),
    )


def _check_attention_backend(config: Any) -> None:
    if isinstance(backend := config.attention_backend, str):
        if backend not in AttnBackend.__members__:
            names = ", ".join(AttnBackend.__members__)
            raise OptionError(f"attention_backend must be one of {names}, not {backend!r}.")
        config.attention_backend = AttnBackend[backend]
