"""How one of Megatron's tensors is made of Hugging Face's tensors, and taken apart again."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_npu.checkpoints.formats.torch_dist import Index

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Link:
    """One tensor of Megatron's, and the Hugging Face tensors that hold the same numbers.

    Megatron fuses projections that read the same input, such as Q, K and V, so its tensor consists
    of one or more parts along the rows. Hugging Face has a tensor for each part, or one tensor with
    the parts one after another. For another arrangement, a subclass overrides `their_shapes`,
    `join` and `split`.
    """

    # The key in a torch_dist checkpoint.
    ours: str
    # The names in the safetensors files.
    theirs: tuple[str, ...]
    # The number of rows of each part, as Megatron orients it.
    rows: tuple[int, ...]
    # The rest of the shape, which is empty for a vector.
    columns: Shape = ()
    # Megatron takes rows from each part in turn, this many times: once per query group for QKV.
    groups: int = 1
    # Whether Hugging Face's weight is [inputs, outputs], where Megatron's is [outputs, inputs].
    transposed: bool = False
    # Where Megatron stacks layers or experts under one key: which one this is, and of how many.
    index: Index = ()
    counts: Index = ()

    @property
    def shape(self) -> Shape:
        """The shape of Megatron's tensor, for one layer and one expert."""
        return sum(self.rows), *self.columns

    @property
    def their_shapes(self) -> list[Shape]:
        """The shape of each tensor in `theirs`."""
        if len(self.theirs) == 1:
            shapes = [self.shape]
        else:
            shapes = [(rows, *self.columns) for rows in self.rows]
        return [shape[::-1] for shape in shapes] if self.transposed else shapes

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """Make Megatron's tensor of those that `theirs` names."""
        parts = [tensor.t() if self.transposed else tensor for tensor in tensors]
        if len(self.rows) == 1:
            return parts[0]
        if len(parts) == 1:
            parts = list(parts[0].split(self.rows))
        grouped = [part.unflatten(0, (self.groups, -1)) for part in parts]
        return torch.cat(grouped, dim=1).flatten(0, 1)

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Take Megatron's tensor apart into those that `theirs` names. This undoes `join`."""
        rows_per_group = [rows // self.groups for rows in self.rows]
        grouped = tensor.unflatten(0, (self.groups, -1)).split(rows_per_group, dim=1)
        parts = [part.flatten(0, 1) for part in grouped]
        if len(parts) > len(self.theirs):
            parts = [torch.cat(parts)]
        return [(part.t() if self.transposed else part).contiguous() for part in parts]
