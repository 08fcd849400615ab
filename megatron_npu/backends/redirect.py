"""What the npu and cpu redirects have in common."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

# Megatron gates its features on a GPU's generation. Ampere has bf16 and no fp8, like Atlas A2.
CAPABILITY = (8, 0)


def returning(value: Any) -> Callable[..., Any]:
    """Return a function that takes any arguments and gives `value`.

    It is a new function each time, because Dynamo fails if two of torch.cuda's names are one
    object.
    """
    return lambda *args, **kwargs: value


def caller_is_megatron() -> bool:
    """Whether the function that asks this was called by Megatron."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith("megatron.")


def name_tensor_types_cuda(prefix: str) -> None:
    """Have `Tensor.type()` say "torch.cuda." in the place of `prefix`, to Megatron only.

    Megatron's optimizers compare it with "torch.cuda.FloatTensor" and the like.
    """
    type_of = torch.Tensor.type

    def tensor_type(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = type_of(self, *args, **kwargs)
        if isinstance(result, str) and result.startswith(prefix) and caller_is_megatron():
            return "torch.cuda." + result.removeprefix(prefix)
        return result

    assign(torch.Tensor, type=tensor_type)


def silence_nvtx() -> None:
    """Make NVTX's ranges and marks do nothing, since they need CUDA."""
    assign(
        torch.cuda.nvtx,
        range_push=returning(0),
        range_pop=returning(0),
        mark=returning(None),
        range=lambda *args, **kwargs: _no_range(),
    )


@contextlib.contextmanager
def _no_range() -> Iterator[None]:
    yield  # not nullcontext: nvtx.range also serves as a decorator


def assign(owner: object, **attributes: Any) -> None:
    """Set attributes on a module or a class, for good. A type checker would refuse plain `=`."""
    for name, value in attributes.items():
        setattr(owner, name, value)
