"""Refuse optimizer state that was saved by position for layers in another order.

Such state would load without an error, and each parameter would get another one's values. So we
record with the state which kind of layers and experts saved it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from megatron.core.transformer.moe.moe_layer import MoELayer

from megatron_npu.errors import CheckpointError

if TYPE_CHECKING:
    from megatron.core.transformer import MegatronModule


# These formats hold the state by its position in the gradient buffer, and not by name.
POSITIONAL_FORMATS = ("dp_reshardable", "dp_zero_gather_scatter", "fully_sharded_bucket_space")
_RECORD = "megatron_npu"
_RECORD_VERSION = 1


def write_record(
    state: dict[str, Any], transformer_impl: str | None, grouped_experts: bool | None
) -> None:
    """Note in an optimizer's state dict which kind of layers and experts it is for."""
    if "optimizer" in state:  # upstream Megatron reads only the parameter groups in there
        state["optimizer"][_RECORD] = {
            "version": _RECORD_VERSION,
            "transformer_impl": transformer_impl,
            "grouped_experts": grouped_experts,
        }


def read_record(state: dict[str, Any]) -> dict[str, Any]:
    """Return what `write_record` noted, which is nothing if upstream Megatron saved the state."""
    record = state.get("optimizer", {}).get(_RECORD, {})
    if record.get("version", _RECORD_VERSION) > _RECORD_VERSION:
        raise CheckpointError(
            "A newer megatron_npu saved this optimizer's state. Upgrade, or pass --no-load-optim."
        )
    return record


def refuse_other_order(saved_impl: str | None, our_impl: str | None) -> None:
    """Refuse state by position that another `--transformer-impl` saved. None means unknown."""
    if saved_impl and our_impl and saved_impl != our_impl:
        raise CheckpointError(
            f"This checkpoint holds the optimizer's state by position, for {saved_impl} layers, "
            f"and {our_impl} layers order their parameters differently. Pass --transformer-impl "
            f"{saved_impl}, or --no-load-optim to take only the weights."
        )


def has_grouped_experts(models: Iterable[MegatronModule]) -> bool | None:
    """Whether the models' experts are grouped and not sequential, or None if they have none."""
    for model in models:
        for module in model.modules():
            if isinstance(module, MoELayer):
                return not hasattr(module.experts, "local_experts")
    return None


def refuse_other_experts(saved_grouped: bool | None, our_grouped: bool | None) -> None:
    """Refuse state by position that the other kind of experts saved. None means unknown."""
    if None not in (saved_grouped, our_grouped) and saved_grouped != our_grouped:
        raise CheckpointError(
            "This checkpoint holds the optimizer's state by position, and grouped and sequential "
            f"experts order their parameters differently. Turn --moe-grouped-gemm "
            f"{'on' if saved_grouped else 'off'}, or pass --no-load-optim to take only the weights."
        )
