"""The settings of attention in a config: their other names, and their checks."""

from typing import Any

from megatron.core.package_info import __version__ as release

from megatron_npu.errors import OptionError, UnsupportedError
from megatron_npu.releases import Releases
from megatron_npu.settings import options
from megatron_npu.settings.options.parsers import CONTEXT_PARALLEL_ALGOS

_COMM_TYPES = ("p2p", "a2a", "all_gather", "a2a+p2p")
_FUSED_MLA_LACKS_TP = Releases(before="0.19")
_MTP_LACKS_CP = Releases(before="0.14")


def check_attention(config: Any) -> None:
    _check_window(config)
    _check_context_parallel(config)
    is_fused = getattr(config, "mla_down_proj_fusion", False)
    if is_fused and config.tensor_model_parallel_size > 1 and release in _FUSED_MLA_LACKS_TP:
        raise UnsupportedError(
            "mla_down_proj_fusion works under tensor parallelism from Megatron 0.19. Turn it off."
        )


def _check_window(config: Any) -> None:
    if (width := options.value(config, "sliding_window")) is not None:
        if config.window_size is not None and tuple(config.window_size) != (width, 0):
            raise OptionError(
                f"sliding_window={width} contradicts window_size={config.window_size}. Set one."
            )
        config.window_size = (width, 0)
    if config.window_size is not None and (
        len(config.window_size) != 2 or min(config.window_size) < -1
    ):
        raise OptionError(
            f"window_size must be (keys before, keys after), with -1 for no limit, not "
            f"{config.window_size}."
        )


def _check_context_parallel(config: Any) -> None:
    if config.context_parallel_size > 1 and config.mtp_num_layers and release in _MTP_LACKS_CP:
        raise UnsupportedError(
            "Multi-token prediction works under context parallelism from Megatron 0.14. Upgrade "
            "it, or set context_parallel_size to 1."
        )
    given = config.cp_comm_type if isinstance(config.cp_comm_type, list) else [config.cp_comm_type]
    named = {comm_type(name) for name in given}
    if (algo := options.value(config, "context_parallel_algo")) is not None:
        meant = CONTEXT_PARALLEL_ALGOS[algo]
        if named not in ({"p2p"}, {meant}):  # p2p is the command line's default
            raise OptionError(
                f"context_parallel_algo={algo} contradicts cp_comm_type={config.cp_comm_type}. "
                "Set one."
            )
        config.cp_comm_type = meant


def comm_type(name: str | None) -> str:
    """Megatron's help spells one of them without its underscore."""
    spelt = {None: "p2p", "allgather": "all_gather"}.get(name, name)
    if spelt not in _COMM_TYPES:
        raise OptionError(f"cp_comm_type must be one of {', '.join(_COMM_TYPES)}, not {name!r}.")
    return spelt
