"""The bytes that a tensor or a collective touches."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy
from torch import Tensor

from megatron_npu.emulator.runtime import address_of


class Region(NamedTuple):
    start: int
    end: int
    # For a region with gaps, its sizes and its strides in bytes, an element's own bytes last.
    sizes: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    @classmethod
    def of_tensor(cls, tensor: Tensor) -> "Region":
        start = tensor.data_ptr()
        if tensor.is_contiguous():
            return cls(start, start + tensor.nbytes)
        sizes = (*tensor.shape, tensor.itemsize)
        strides = (*(stride * tensor.itemsize for stride in tensor.stride()), 1)
        last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        return cls(start, start + last + 1, sizes, strides)

    @classmethod
    def of_memory(cls, memory: memoryview) -> "Region":
        return cls(address_of(memory), address_of(memory) + len(memory))

    def overlaps(self, other: "Region") -> bool:
        """Whether the two share a byte. Two columns of one matrix do not."""
        if self.end <= other.start or other.end <= self.start:
            return False
        return not (self.sizes or other.sizes) or numpy.shares_memory(self._array(), other._array())

    def _array(self) -> numpy.ndarray:
        interface = {
            "version": 3,
            "typestr": "|u1",
            "data": (self.start, True),
            "shape": self.sizes or (self.end - self.start,),
            "strides": self.strides or None,
        }
        return numpy.asarray(SimpleNamespace(__array_interface__=interface))
