"""FSDP's subclass of the data-parallel config, which as a dataclass has its own `__init__`."""

from megatron_npu.core.distributed.distributed_data_parallel_config import config_init
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def patch(patcher: Patcher) -> None:
    module = "megatron.core.distributed.torch_fully_sharded_data_parallel_config"
    patcher.wrap(
        f"{module}.TorchFullyShardedDataParallelConfig.__init__",
        config_init,
        why="The data-parallel config takes fsdp2_config_path",
        releases=Releases(since="0.13"),
    )
