"""Translate the names and the arguments in a `megatron.legacy` checkpoint to a core model's."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from megatron_npu.errors import CheckpointError
from megatron_npu.log import notice

_OLDER_NAMES = {r"\.transformer\.": ".encoder.", r"\.attention\.": ".self_attention."}
_CORE_NAMES = {
    r"^language_model\.": "",
    r"^encoder\.": "decoder.",
    r"\.final_norm\.": ".final_layernorm.",
    r"\.input_norm\.": ".input_layernorm.",
    r"\.post_attention_norm\.": ".pre_mlp_layernorm.",
    r"\.query_key_value\.": ".linear_qkv.",
    r"\.dense\.": ".linear_proj.",
    r"\.dense_h_to_4h\.": ".linear_fc1.",
    r"\.dense_4h_to_h\.": ".linear_fc2.",
    r"\.mlp\.local_experts\.": ".mlp.experts.local_experts.",
    r"^word_embeddings_for_head\.": "output_layer.",
}
# Arguments that upstream Megatron's legacy model ignores, with the values that it computes by.
_IGNORED_UPSTREAM: dict[str, Any] = {
    "window_size": None,
    "softmax_type": "vanilla",
    "qk_layernorm": False,
}


def _renamed(name: str, table: Mapping[str, str]) -> str:
    for old, new in table.items():
        name = re.sub(old, new, name)
    return name


def tensors_in(state: Mapping[str, Any], prefix: str = "") -> dict[str, Tensor]:
    """Return a model's tensors under core's names, from legacy's nested state or a flat one."""
    tensors: dict[str, Tensor] = {}
    for key, value in state.items():
        if isinstance(value, Mapping):
            tensors |= tensors_in(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor) and "_extra_state" not in key:
            tensors[_core_name(prefix + key)] = value
    return tensors


def _core_name(name: str) -> str:
    if not name.startswith(("language_model.", "word_embeddings_for_head.")):
        return name
    name = _renamed(name, _OLDER_NAMES).replace("layernorm.", "norm.")
    return _renamed(name, _CORE_NAMES)


def is_legacy(args: Mapping[str, Any]) -> bool:
    """Whether saved arguments describe a legacy model. Older releases had the opposite flag."""
    return args.get("use_legacy_models", not args.get("use_mcore_models", True))


def as_stock_computed(args: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that a run really computed with, where they differ from its arguments.

    Upstream Megatron's legacy model accepts some flags and ignores them, and saves them all the
    same. For a checkpoint of any other model the result is empty.
    """
    if not is_legacy(args) or "use_partial_rope" in args:  # we and ModelLink have that option
        return {}
    held = {name: off for name, off in _IGNORED_UPSTREAM.items() if args.get(name, off) != off}
    if args.get("position_embedding_type") == "rope":
        held |= {"rotary_base": 10000, "use_rope_scaling": False}
    if args.get("num_experts"):
        held |= {"moe_router_load_balancing_type": "sinkhorn"}
    return held


def core_arguments(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of the core model that computes what a legacy model did."""
    if saved.get("apply_residual_connection_post_layernorm"):
        raise CheckpointError(
            "Core layers ignore --apply-residual-connection-post-layernorm, so no core model "
            "computes what this one does. Keep training it with --use-legacy-models."
        )
    args = {**saved, **as_stock_computed(saved)}
    args["gelu_tanh"] = bool(args.get("gelu_tanh") or args.get("openai_gelu"))
    if not args.get("num_experts"):
        return args
    if "sinkhorn" in args["moe_router_load_balancing_type"]:
        args |= {"moe_router_topk": 1, "moe_ffn_hidden_size": args["ffn_hidden_size"]}
    else:
        notice("The core model drops no tokens, unless it gets a --moe-expert-capacity-factor.")
    args["moe_router_pre_softmax"] = args["moe_router_topk"] == 1
    if (interval := args.get("expert_interval") or 1) > 1:
        args["moe_layer_freq"] = [int(n % interval == 0) for n in range(1, args["num_layers"] + 1)]
    return args
