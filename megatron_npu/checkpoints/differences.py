"""Compare the model that a run builds with the one that its checkpoint holds.

Megatron compares three sizes. It loads the weights that the new model has a place for, and says
nothing of the others, nor of a setting such as RoPE's base under which they mean something else.
"""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_npu.checkpoints.formats import legacy, origin
from megatron_npu.errors import CheckpointError
from megatron_npu.log import notice
from megatron_npu.settings import architecture
from megatron_npu.settings.architecture import Architecture, moe_layers
from megatron_npu.settings.options import get

# If one of these is off or smaller in the run, some of the checkpoint's weights have no place.
_ADD_WEIGHTS = (
    "add_bias_linear",
    "add_dense_bias",
    "add_qkv_bias",
    "attention_output_gate",
    "embed_layernorm",
    "moe_router_enable_expert_bias",
    "moe_shared_expert_gate",
    "moe_shared_expert_intermediate_size",
    "num_experts",
    "num_layers",
    "post_norm",
    "qk_layernorm",
    "untie_embeddings_and_output_weights",
)
# If one of these differs, weights of the right shape are read in the wrong way.
_ARRANGE_WEIGHTS = (
    "apply_layernorm_1p",
    "moe_layer_freq",
    "multi_latent_attention",
    "normalization",
    "num_attention_heads",
    "num_query_groups",
    "rotary_interleaved",
)
_SIZES = ("num_layers", "hidden_size", "num_attention_heads")


def check(args: Namespace, saved: Mapping[str, Any], folder: Path) -> None:
    """Refuse a difference that would lose or misread weights, and warn of any other."""
    if not all(saved.get(name) and get(args, name) for name in _SIZES):
        return  # it is no transformer that Megatron's flags describe
    saved = {**saved, **legacy.as_stock_computed(saved)}
    theirs, ours = _model(saved), _model(vars(args))
    if saved.get(origin.ARGUMENT) and not _is_on_purpose(args):
        architecture.require_release(theirs)
    harmful: list[str] = []
    harmless: list[str] = []
    for name in sorted(theirs.keys() & ours.keys()):
        if theirs[name] != ours[name] and _is_known(name, saved):
            words = f"{name} is {ours[name]} here, and was {theirs[name]}"
            is_harmful = _is_harmful(name, theirs[name], ours[name]) and not _is_on_purpose(args)
            (harmful if is_harmful else harmless).append(words)
    if harmful:
        listing = "".join(f"\n  {words}" for words in harmful)
        raise CheckpointError(
            f"This run's model differs from the one in {folder}, whose weights would be lost or "
            f"misread:{listing}\nPass --use-checkpoint-args, or the flags that match. To load only "
            "a part on purpose, pass --dist-ckpt-strictness log_all."
        )
    if harmless:
        listing = "".join(f"\n  {words}" for words in harmless)
        notice(f"This run computes another model than the one in {folder}:{listing}")


def _model(args: Mapping[str, Any]) -> Architecture:
    model = architecture.computed_by(architecture.saved_in(args))
    del model["max_position_embeddings"]  # a limit, or else a shape that loading checks
    model["valid_vocab_size"] = model["valid_vocab_size"] or args.get("padded_vocab_size")
    if model["valid_vocab_size"] is None:  # until the tokenizer is built
        del model["valid_vocab_size"]
    if model["num_experts"]:
        model["moe_layer_freq"] = moe_layers(model)
        if all(model["moe_layer_freq"]):
            del model["ffn_hidden_size"]
    return model


def _is_known(name: str, saved: Mapping[str, Any]) -> bool:
    """A converted model states what differs from the defaults. An old release lacked some flags."""
    spellings = {name, architecture.FIELD_NAMES.get(name, name)}
    return bool(saved.get(origin.ARGUMENT)) or not spellings.isdisjoint(saved)


def _is_harmful(name: str, saved: Any, given: Any) -> bool:
    if name in _ADD_WEIGHTS:
        return (saved or 0) > (given or 0)
    if name == "position_embedding_type":
        return saved == "learned_absolute"
    if name == "softmax_type":
        return saved == "learnable"
    return name in _ARRANGE_WEIGHTS


def _is_on_purpose(args: Namespace) -> bool:
    loads_a_part = get(args, "dist_ckpt_strictness") in ("log_all", "ignore_all", "return_all")
    return loads_a_part or bool(get(args, "moe_use_upcycling"))
