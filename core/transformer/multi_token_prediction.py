"""Multi-token prediction (MTP), on our layers and with right gradients under tensor parallelism."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region
from megatron.core.transformer import multi_token_prediction
from torch import Tensor

from megatron_npu import compat
from megatron_npu.core.extensions import transformer_engine
from megatron_npu.features import loss_weights
from megatron_npu.features.fused_loss import Operands
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def roll_tensor(
    original: Callable[..., tuple[Tensor, Tensor]], tensor: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """Shift a tensor, and return its sum too. For a loss mask, that sum divides the loss."""
    rolled, total = original(tensor, *args, **kwargs)
    is_loss_mask = total is not None and rolled.is_floating_point() and rolled.dim() == 2
    return rolled, loss_weights.mtp_tokens(total) if is_loss_mask else total


def acceptance_counts(
    original: Callable[..., tuple[Tensor, Tensor]],
    mtp_logits: Tensor | Operands,
    mtp_labels: Tensor,
    loss_mask: Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Count the right guesses and all guesses. Under the fused loss, a few positions at a time."""
    if not isinstance(mtp_logits, Operands):
        return original(mtp_logits, mtp_labels, loss_mask, *args, **kwargs)
    counts = [
        torch.stack(original(logits, mtp_labels[:, at], loss_mask[:, at], *args, **kwargs))
        for at, logits in mtp_logits.logits_in_chunks()
    ]
    right, guesses = torch.stack(counts).sum(0)
    return right, guesses


def checkpointed_forward(
    original: Callable[..., Tensor], self: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """Recompute an MTP layer with its padding mask.

    Other micro-batches run before backward does, so the mask cannot wait on the layer itself.
    """
    padding_mask = kwargs.pop("padding_mask", None)
    forward = functools.partial(self._proj_and_transformer_layer, padding_mask=padding_mask)
    layer = SimpleNamespace(config=self.config, _proj_and_transformer_layer=forward)
    return original(layer, *args, **kwargs)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        f"{multi_token_prediction.__name__}._compute_mtp_acceptance_counts",
        acceptance_counts,
        why="Under --mtp-mem-efficient-logits the logits never exist whole",
        releases=compat.MTP_COUNTS_ACCEPTANCES,
    )
    patcher.wrap(
        f"{multi_token_prediction.__name__}.roll_tensor",
        roll_tensor,
        why="MTP's loss is a mean on each context-parallel rank, and NaN on one without targets",
        releases=compat.MTP_LOSS_IS_PER_CP_RANK,
    )
    patcher.wrap(
        f"{multi_token_prediction.__name__}.MultiTokenPredictionLayer._checkpointed_forward",
        checkpointed_forward,
        why="Full recomputation fails, as it is given a padding mask that it does not take",
        releases=Releases(since="0.18", before="0.19"),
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
