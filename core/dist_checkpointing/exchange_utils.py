"""The exchange of loaded shards between ranks on NumPy 2, which has dropped `np.product`."""

import numpy

from megatron_npu.patching import ModuleOverlay, Patcher
from megatron_npu.releases import Releases


def patch(patcher: Patcher) -> None:
    patcher.supply(
        "megatron.core.dist_checkpointing.exchange_utils",
        {"np": ModuleOverlay(numpy, product=numpy.prod)},
        why="Saving the distributed optimizer fails on NumPy 2",
        releases=Releases(before="0.16"),
    )
