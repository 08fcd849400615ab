"""MindSpeed's flags for sparse, linear and windowed attention, as Megatron's."""

from argparse import Namespace
from collections.abc import Callable

from megatron_npu import compat
from megatron_npu.log import notice
from megatron_npu.settings import variants
from megatron_npu.settings.mindspeed.spellings import Given, Refusal, assign
from megatron_npu.settings.options import get

# Each of Megatron's arguments, with MindSpeed's name for it and MindSpeed's default.
_INDEXER = {
    "dsa_indexer_n_heads": ("index_n_heads", 64),
    "dsa_indexer_head_dim": ("index_head_dim", 128),
    "dsa_indexer_topk": ("index_topk", 2048),
    "dsa_indexer_loss_coeff": ("indexer_loss_coeff", 1.0),
    "dsa_indexer_topk_freq": ("index_topk_freq", 1),
    "dsa_indexer_skip_topk_offset": ("index_skip_topk_offset", 2),
    "dsa_indexer_rope_interleaved": ("apply_rope_no_in_complex", False),
}
# For these a 0 that was given differs from MindSpeed's default.
WATCHED = ("dsa_indexer_loss_coeff", "dsa_indexer_skip_topk_offset")


def _choose(args: Namespace, variant: str) -> None:
    if not compat.HAS_ATTENTION_VARIANTS:
        raise Refusal(f"It needs Megatron 0.19. Upgrade from {compat.release()}.")
    assign(args, variants.FIELD, variant)
    if args.transformer_impl == "local":
        notice("For these layers, --transformer-impl is transformer_engine, and not local.")
        args.transformer_impl = "transformer_engine"


def sparse(args: Namespace, given: Given) -> None:
    _choose(args, variants.SPARSE)
    for ours, (theirs, default) in _INDEXER.items():
        if theirs in given:
            assign(args, ours, given[theirs])
        elif ours not in given and not get(args, ours):
            setattr(args, ours, default)
    args.dsa_indexer_use_sparse_loss = True
    args.dsa_indexer_k_norm_epsilon = args.dsa_indexer_k_norm_epsilon or 1e-6
    args.dsa_indexer_rotate_activation = "no_use_sparse_c8_indexer" not in given


def needs(name: str, what: str) -> Callable[[Namespace, Given], None]:
    """The translation of a flag that is read together with the flag `name`."""

    def translate(args: Namespace, given: Given) -> None:
        if name not in given:
            raise Refusal(what)

    return translate


def share_among_predictions(args: Namespace, given: Given) -> None:
    if (args.mtp_num_layers or 0) > 1:
        raise Refusal("Each MTP layer chooses its own keys here. Leave it out.")


def delta_net(args: Namespace, given: Given) -> None:
    if not (period := given.get("full_attention_interval")):
        return
    _choose(args, variants.LINEAR)
    assign(args, "linear_attention_freq", period)
    assign(args, "linear_conv_kernel_dim", given.get("mamba_d_conv", args.linear_conv_kernel_dim))
    if given.get("mamba_expand", 1) != 1:
        raise Refusal("--mamba-expand must be 1. --linear-value-head-dim sets the width.")


def has_a_delta_net(args: Namespace, given: Given) -> None:
    if variants.of(args) != variants.LINEAR:
        raise Refusal(
            "We have no Mamba. For a gated delta net, give qwen3_next_spec and "
            "--full-attention-interval."
        )


def every_other_window(args: Namespace, given: Given) -> None:
    """MindSpeed counts the query's own position in the window, and starts with the first layer."""
    if not hasattr(args, "window_attn_skip_freq"):
        raise Refusal(f"It needs Megatron 0.15. Upgrade from {compat.release()}.")
    assign(args, "sliding_window", given["interleave_sliding_window"] - 1)
    assign(args, "window_attn_skip_freq", 2)


def mask_type(name: str) -> Callable[[Namespace, Given], None]:
    """Either type hides the future, and other documents under --reset-attention-mask."""

    def translate(args: Namespace, given: Given) -> None:
        if given[name] not in ("causal", "general"):
            raise Refusal(f"It is causal or general, and not {given[name]}.")

    return translate


def sparse_mode(args: Namespace, given: Given) -> None:
    if given["sparse_mode"] not in (0, 1, 2, 3, 4):
        raise Refusal("Modes above 4 have a prefix that is not causal. Leave it out.")
