"""Keep weights off the device until they are sharded, so that no device ever holds them all."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from megatron_npu.errors import SetupError


def _move(param: Tensor, value: Tensor) -> None:
    """Give a parameter a value on any device, even meta, keeping its identity and attributes."""
    moved = nn.Parameter(value, param.requires_grad)
    vars(moved).update(vars(param))
    torch.utils.swap_tensors(param, moved)


@contextmanager
def parameters_off_the_device(is_first_rank: bool) -> Iterator[None]:
    """Move each module's weights away as soon as it is built and attached to its parent.

    The first rank keeps them on its host, and the others drop them. So the weights, buffers and
    random states are those of an ordinary build, whereas Megatron's build on the meta device leaves
    them empty.
    """
    place = "cpu" if is_first_rank else "meta"

    def on_attaching(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is None:
            return
        for param in child.parameters():
            if param.device.type not in (place, "meta"):
                _move(param, param.detach().to(place))

    with (
        torch.device("cpu"),
        nn.modules.module.register_module_module_registration_hook(on_attaching),
    ):
        yield


def share_buffers(model: nn.Module, group: ProcessGroup) -> None:
    """Move a model's buffers to the device, and give every rank the first one's saved buffers."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = buffer = buffer.cuda()
            if name not in module._non_persistent_buffers_set:  # which a checkpoint may have set
                dist.broadcast(buffer, dist.get_global_rank(group, 0), group)


def materialize(
    params: Iterable[Tensor], group: ProcessGroup, dtype: torch.dtype | None = None
) -> None:
    """Give every rank the first rank's values of these parameters, on its device."""
    for param in params:
        if param.is_meta and group.rank() == 0:
            raise SetupError(
                "The first rank's weights are on the meta device, so there are none to shard. "
                "Build them on its host, as --init-model-with-meta-device does."
            )
        value = torch.empty_like(param, device="cuda") if param.is_meta else param.detach().cuda()
        dist.broadcast(value, dist.get_global_rank(group, 0), group)
        _move(param, value.to(dtype or value.dtype))
