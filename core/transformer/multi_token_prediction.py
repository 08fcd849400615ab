"""Multi-token prediction (MTP), on our layers and with right gradients under tensor parallelism."""

from collections.abc import Callable
from typing import Any

from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region
from megatron.core.transformer import multi_token_prediction
from torch import Tensor

from megatron_npu import compat
from megatron_npu.core.extensions import transformer_engine
from megatron_npu.features import loss_weights
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def roll_tensor(
    original: Callable[..., tuple[Tensor, Tensor]], tensor: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """Shift a tensor, and return its sum too. For a loss mask, that sum divides the loss."""
    rolled, total = original(tensor, *args, **kwargs)
    is_loss_mask = total is not None and rolled.is_floating_point() and rolled.dim() == 2
    return rolled, loss_weights.mtp_tokens(total) if is_loss_mask else total


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        f"{multi_token_prediction.__name__}.roll_tensor",
        roll_tensor,
        why="MTP's loss is a mean on each context-parallel rank, and NaN on one without targets",
        releases=compat.MTP_LOSS_IS_PER_CP_RANK,
    )
    patcher.supply(
        multi_token_prediction.__name__,
        transformer_engine.IS_INSTALLED,
        if_used=transformer_engine.names_for_specs(),
        why="TE specs build our layers",
        releases=Releases(before="0.20"),
    )
    patcher.rebind(  # here only: the function's other callers do need the sum
        f"{multi_token_prediction.__name__}.all_gather_last_dim_from_tensor_parallel_region",
        gather_from_tensor_model_parallel_region,
        why="Its backward sums equal gradients, which multiplies MTP's by the tensor ranks",
        releases=Releases(before="0.13"),
    )
