"""The first stage: rewrite MindSpeed's flags in `args` as the Megatron flags that they mean."""

from argparse import Namespace

from megatron_npu import compat
from megatron_npu.errors import MegatronNpuError, UnsupportedError
from megatron_npu.log import notice
from megatron_npu.settings.mindspeed import rope, specs
from megatron_npu.settings.mindspeed.declarations import FLAGS
from megatron_npu.settings.mindspeed.parsing import take_given
from megatron_npu.settings.mindspeed.refused import NATIVE_VALUES, REFUSED_VALUES
from megatron_npu.settings.mindspeed.spellings import Given, Refusal, pai_router
from megatron_npu.settings.moe import balancing
from megatron_npu.settings.options import get
from megatron_npu.settings.unsupported import turn_off_idle


def translate(args: Namespace) -> list[MegatronNpuError]:
    """Return what has no translation, for the message that also has what `check` finds."""
    given = take_given(args)
    problems = _refused_values(args)
    _respell_values(args, given)
    turn_off_idle(args)
    rope.warn_of_an_idle_factor(args, given)
    try:
        specs.translate(args, given)
    except Refusal as refusal:
        problems.append(f"--spec {args.spec[0]}: {refusal}")
    refused: dict[str, list[str]] = {}  # the flags of one feature share a line
    for flag in (flag for flag in FLAGS if flag.name in given):
        try:
            if flag.translate:
                flag.translate(args, given)
            elif flag.is_refused:
                raise Refusal(flag.here)
            else:
                notice(f"{flag.spelling} has no effect here. {flag.here}")
        except Refusal as refusal:
            refused.setdefault(f"{flag.meaning} {refusal}", []).append(flag.spelling)
    problems += [f"{', '.join(flags)}: {why}" for why, flags in refused.items()]
    if not problems:
        return []
    listing = "".join(f"\n  {problem}" for problem in problems)
    return [UnsupportedError(f"These flags of MindSpeed's cannot be honoured:{listing}")]


def _refused_values(args: Namespace) -> list[str]:
    """Values that MindSpeed gives to Megatron's own flags, and that we lack."""
    problems = []
    for spelling, values in REFUSED_VALUES.items():
        given = get(args, spelling[2:].replace("-", "_"))
        for word in given if isinstance(given, list) else [given]:
            advice = values.get(str(word))
            if advice and not NATIVE_VALUES.get(word):
                problems.append(f"{spelling} {word}: {advice}")
    return problems


def _respell_values(args: Namespace, given: Given) -> None:
    """Values that MindSpeed gives to Megatron's own flags, and that Megatron spells otherwise."""
    if "pai_megatron_aux_loss" in balancing(args):
        pai_router(args, given)
    if get(args, "moe_layer_freq") == -1:
        args.moe_layer_freq = 1
    is_sequential = get(args, "moe_token_dispatcher_type") == "alltoall_seq"
    if is_sequential and not _alltoall_seq_can_run(args, given):
        notice(
            "Megatron has replaced the dispatcher alltoall_seq by alltoall, with the same results."
        )
        args.moe_token_dispatcher_type = "alltoall"


def _alltoall_seq_can_run(args: Namespace, given: Given) -> bool:
    """Megatron's own takes neither varying lengths nor experts that tensor ranks do not split."""
    has_whole_experts = "moe_tp_extend_ep" in given and args.tensor_model_parallel_size > 1
    is_beyond_it = has_whole_experts or "no_pad_to_seq_lengths" in given
    return bool(compat.HAS_ALLTOALL_SEQ) and not is_beyond_it
