"""Averages over gloo, which has them from torch 2.8. Megatron's logs and FSDP need them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from megatron_npu.backends.redirect import assign


def add_averages() -> None:
    """Divide first and then sum, so that a collective may still be asynchronous."""
    assign(
        dist,
        all_reduce=_with_average(dist.all_reduce),
        reduce_scatter_tensor=_with_average(dist.reduce_scatter_tensor),
    )


def _with_average(native: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(native)

    @functools.wraps(native)
    def collective(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return native(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments
        if given.get("op", ReduceOp.SUM) == ReduceOp.AVG:
            given["op"], ranks = ReduceOp.SUM, dist.get_world_size(given.get("group"))
            if "input" in given:
                given["input"] = given["input"] / ranks
            else:
                given["tensor"].detach().div_(ranks)
        return native(**given)

    return collective
