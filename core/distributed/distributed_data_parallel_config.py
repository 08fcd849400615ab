"""The config of data parallelism, with the path of FSDP2's settings as a further keyword."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron_npu.patching import Patcher
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.distributed import DistributedDataParallelConfig


def config_init(
    original: Callable[..., None], self: DistributedDataParallelConfig, *args: Any, **kwargs: Any
) -> None:
    """Build the config, with `fsdp2_config_path` from the keyword or else the command line."""
    on_command_line = getattr(options.parsed_arguments(), "fsdp2_config_path", None)
    self.fsdp2_config_path = kwargs.pop("fsdp2_config_path", None) or on_command_line
    original(self, *args, **kwargs)


def patch(patcher: Patcher) -> None:
    module = "megatron.core.distributed.distributed_data_parallel_config"
    patcher.wrap(
        f"{module}.DistributedDataParallelConfig.__init__",
        config_init,
        why="The data-parallel config takes fsdp2_config_path",
    )
