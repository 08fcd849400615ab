"""Check the MoE settings of a config or of the parsed arguments, and spell them Megatron's way."""

from typing import Any

from megatron.core.transformer.moe import moe_layer

from megatron_npu.errors import OptionError, UnsupportedError


def balancing(settings: Any) -> list[Any]:
    """Later releases take a list of balancing types."""
    kinds = getattr(settings, "moe_router_load_balancing_type", None)
    return kinds if isinstance(kinds, list) else [kinds]


def set_balancing(settings: Any, kind: str) -> None:
    is_list = isinstance(settings.moe_router_load_balancing_type, list)
    settings.moe_router_load_balancing_type = [kind] if is_list else kind


def check_moe(settings: Any) -> None:
    experts = getattr(settings, "num_moe_experts", None) or getattr(settings, "num_experts", None)
    if not experts:
        return
    ranks = getattr(settings, "expert_model_parallel_size", 1)
    if experts % ranks:
        raise OptionError(
            f"{experts} experts cannot be shared out over {ranks} ranks. Choose an "
            "expert_model_parallel_size that divides their number."
        )
    has_seq = hasattr(moe_layer, "MoEAlltoAllSEQTokenDispatcher")
    if getattr(settings, "moe_token_dispatcher_type", None) == "alltoall_seq" and not has_seq:
        raise UnsupportedError(
            "Megatron removed the dispatcher alltoall_seq in 0.13. Use its successor, alltoall."
        )
    if "softmax_topk" in (kinds := balancing(settings)):
        if len(kinds) > 1:
            raise OptionError(
                "The balancing type softmax_topk stands alone. Beside others, leave it out and "
                "set moe_router_pre_softmax."
            )
        _spell_out_softmax_topk(settings)


def _spell_out_softmax_topk(settings: Any) -> None:
    """A softmax over all experts and then the top k, not renormalised, with no auxiliary loss."""
    if settings.moe_router_score_function != "softmax":
        raise OptionError(
            "The balancing type softmax_topk contradicts the score function "
            f"{settings.moe_router_score_function}. Use the type none."
        )
    set_balancing(settings, "none")
    settings.moe_router_pre_softmax = True
