"""The MoE settings, which a TransformerConfig and the command line share."""

from megatron_npu import compat
from megatron_npu.errors import OptionError, Problems, UnsupportedError
from megatron_npu.settings.options import get

_BALANCING = "moe_router_load_balancing_type"


def balancing(settings: object) -> list[str]:
    """The load-balancing types. Older releases take one, and later ones a list."""
    kinds = get(settings, _BALANCING)
    return kinds if isinstance(kinds, list) else [kinds]


def in_the_form_of_its_balancing(settings: object, kind: str) -> str | list[str]:
    return [kind] if isinstance(get(settings, _BALANCING), list) else kind


def set_balancing(settings: object, kind: str) -> None:
    setattr(settings, _BALANCING, in_the_form_of_its_balancing(settings, kind))


def _experts(settings: object) -> int | None:
    return get(settings, "num_moe_experts") or get(settings, "num_experts")


def asks_for_softmax_topk(settings: object) -> bool:
    """ModelLink's name for a softmax over all experts and then the top k, with no auxiliary loss.

    Megatron calls that `moe_router_pre_softmax`, with the balancing type "none".
    """
    return bool(_experts(settings)) and "softmax_topk" in balancing(settings)


def check(settings: object) -> Problems:
    if not (experts := _experts(settings)):
        return
    ranks = get(settings, "expert_model_parallel_size") or 1
    if experts % ranks:
        yield OptionError(
            f"{experts} experts cannot be shared out over {ranks} ranks. Choose an "
            "expert_model_parallel_size that divides their number."
        )
    is_sequential = get(settings, "moe_token_dispatcher_type") == "alltoall_seq"
    if is_sequential and not compat.HAS_ALLTOALL_SEQ:
        yield UnsupportedError(
            "Megatron removed the dispatcher alltoall_seq in 0.13. Use its successor, alltoall."
        )
    if not asks_for_softmax_topk(settings):
        return
    if len(balancing(settings)) > 1:
        yield OptionError(
            "The balancing type softmax_topk stands alone. Beside others, leave it out and set "
            "moe_router_pre_softmax."
        )
    if (function := get(settings, "moe_router_score_function")) != "softmax":
        yield OptionError(
            f"The balancing type softmax_topk contradicts the score function {function}. Use the "
            "type none."
        )
