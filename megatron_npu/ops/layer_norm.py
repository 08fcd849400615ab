"""LayerNorm over the last dimension. `F.layer_norm` is one kernel on every backend, NPUs too."""

import torch.nn.functional as F
from torch import Tensor


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)
