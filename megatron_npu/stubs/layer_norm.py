"""Stand-ins for apex's two layer-norm functions. Megatron calls `apply` and inspects `forward`."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor


class FusedLayerNormAffineFunction:
    """LayerNorm with a weight and a bias, over the last dimensions that `shape` gives."""

    @staticmethod
    def forward(
        x: Tensor, weight: Tensor, bias: Tensor, shape: Sequence[int], eps: float
    ) -> Tensor:
        return F.layer_norm(x, shape, weight, bias, eps)

    apply = forward


class FastLayerNormFN:
    """The same, over the dimensions of the weight."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    apply = forward
