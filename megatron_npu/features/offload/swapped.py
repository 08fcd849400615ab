"""`swap_optimizer`: Adam whose main weights and moments live in the host's pinned memory.

They pass through the device slice by slice. While one slice is updated, one stream brings in the
next and another sends the last one back.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_npu import backends
from megatron_npu.features.offload.blocks import Slice
from megatron_npu.features.offload.precision_aware import PrecisionAwareAdam

_IN_FLIGHT = 3  # slices: arriving, being updated, and leaving


class SwappedAdam(PrecisionAwareAdam):
    """Stores no remainders, which would save none of the device and change how ties round."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        settings["store_param_remainders"] = False
        super().__init__(*args, **settings)
        self._inward, self._outward = torch.cuda.Stream(), torch.cuda.Stream()

    def _zeros(self, size: int, dtype: torch.dtype) -> Tensor:
        is_pinned = backends.activate().name != "cpu"
        return torch.zeros(size, dtype=dtype, device="cpu", pin_memory=is_pinned)

    def _on_the_device(self, slices: Sequence[Slice]) -> Iterator[Slice]:
        main, buffers = torch.cuda.current_stream(), _buffers_for(slices)
        sent: list[torch.cuda.Event] = []
        self._inward.wait_stream(main)  # which may still use the memory that the buffers now have
        for index, each in enumerate(slices):
            buffer = buffers[index % _IN_FLIGHT]
            staged = {name: buffer[name][: len(x)] for name, x in each.state.items()}
            if index >= _IN_FLIGHT:
                self._inward.wait_event(sent[index - _IN_FLIGHT])
            _copy(self._inward, each.state, staged)
            main.wait_stream(self._inward)
            yield each._replace(state=staged)
            self._outward.wait_stream(main)
            _copy(self._outward, staged, each.state)
            sent.append(self._outward.record_event())
        main.wait_stream(self._outward)

    def _stored(self, param: Tensor, name: str) -> Tensor:
        stored = super()._stored(param, name)
        self._outward.synchronize()  # the host is about to touch it
        return stored


def _buffers_for(slices: Sequence[Slice]) -> list[dict[str, Tensor]]:
    by_size = sorted((pair for each in slices for pair in each.state.items()), key=_length)
    largest = dict(by_size)
    return [
        {name: torch.empty(len(x), dtype=x.dtype, device="cuda") for name, x in largest.items()}
        for _ in slices[:_IN_FLIGHT]
    ]


def _length(named: tuple[str, Tensor]) -> int:
    return len(named[1])


def _copy(stream: torch.cuda.Stream, sources: dict[str, Tensor], to: dict[str, Tensor]) -> None:
    with torch.cuda.stream(stream):
        for name, source in sources.items():
            to[name].copy_(source, non_blocking=True)
