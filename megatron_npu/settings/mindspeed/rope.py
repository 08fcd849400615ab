"""--rope-scaling-factor is Llama 3's in Megatron, and in MindSpeed what its type says."""

from argparse import Namespace

from megatron_npu import compat
from megatron_npu.log import notice
from megatron_npu.settings.mindspeed.spellings import Given, Refusal
from megatron_npu.settings.options.option import flag_of

_LLAMA3_CONTEXT = 8192
_CONTEXT = "rope_scaling_original_max_position_embeddings"
# Each field of MLA's config, with MindSpeed's name for it and its value when neither is given.
_YARN = {
    "rope_type": ("rope_scaling_type", None),
    "rotary_scaling_factor": ("rope_scaling_factor", None),
    "original_max_position_embeddings": (_CONTEXT, None),
    "beta_fast": ("beta_fast", 32),
    "beta_slow": ("beta_slow", 1),
    "mscale": ("rope_scaling_mscale", 1.0),
    "mscale_all_dim": ("rope_scaling_mscale_all_dim", 0.0),
}
# Megatron's own flags that must be told from their defaults.
WATCHED = ("rope_scaling_factor", *_YARN)


def warn_of_an_idle_factor(args: Namespace, given: Given) -> None:
    if "rope_scaling_factor" in given and not (
        args.use_rope_scaling or "rope_scaling_type" in given
    ):
        notice(
            "--rope-scaling-factor alone scales nothing. Add --use-rope-scaling for Llama 3's "
            "scaling, or --rope-scaling-type yarn for YaRN."
        )


def needs_a_type(args: Namespace, given: Given) -> None:
    if "rope_scaling_type" not in given:
        raise Refusal("It needs --rope-scaling-type yarn.")


def original_context(args: Namespace, given: Given) -> None:
    """`scaling` reads it. Newer releases have a flag of this name too, for MLA's YaRN."""
    if not ("rope_scaling_type" in given or hasattr(args, "original_max_position_embeddings")):
        raise Refusal("It needs --rope-scaling-type.")


def llama3_shape(args: Namespace, given: Given) -> None:
    if (given.get("low_freq_factor", 1), given.get("high_freq_factor", 4)) != (1, 4):
        raise Refusal("Megatron's Llama 3 scaling has the published factors, 1 and 4.")


def scaling(args: Namespace, given: Given) -> None:
    kind = given["rope_scaling_type"]
    if kind == "llama3" and not args.multi_latent_attention:
        contexts = {given.get(_CONTEXT), given.get("original_max_position_embeddings")}
        if contexts - {None, _LLAMA3_CONTEXT}:
            raise Refusal(f"Megatron's Llama 3 scaling extends a context of {_LLAMA3_CONTEXT}.")
        args.use_rope_scaling = True
    elif kind == "yarn" and args.multi_latent_attention:
        _yarn(args, given)
    else:
        raise Refusal(
            f"{kind} is not available for this attention. There are llama3 without MLA, yarn with "
            "it, and from Megatron 0.18 --position-embedding-type yarn."
        )


def _yarn(args: Namespace, given: Given) -> None:
    if args.use_rope_scaling:
        raise Refusal("YaRN excludes --use-rope-scaling, which is Llama 3's.")
    for field, (theirs, default) in _YARN.items():
        values = {given[name] for name in (field, theirs) if name in given} or {default}
        if None in values:
            raise Refusal(f"YaRN needs {flag_of(theirs)}.")
        if len(values) > 1:
            raise Refusal(f"{flag_of(theirs)} contradicts {flag_of(field)}. Leave one out.")
        setattr(args, field, *values)
    if compat.HAS_THE_FIRST_YARN and args.mscale != args.mscale_all_dim:
        raise Refusal("Before Megatron 0.14 YaRN needs the two mscales to be equal. Upgrade it.")
