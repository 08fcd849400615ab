"""Sharded tensors on NumPy 2, which has dropped `np.product`."""

from typing import Any

import numpy

from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


class _NumpyWithProduct:
    product = staticmethod(numpy.prod)

    def __getattr__(self, name: str) -> Any:
        return getattr(numpy, name)


def patch(patcher: Patcher) -> None:
    for module in ("mapping", "validation", "exchange_utils"):
        patcher.add(
            f"megatron.core.dist_checkpointing.{module}",
            {"np": _NumpyWithProduct()},
            why="Saving the distributed optimizer fails on NumPy 2",
            releases=Releases(before="0.16"),
        )
