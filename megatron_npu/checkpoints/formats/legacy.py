"""A legacy checkpoint's names and arguments, as a core model has them."""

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
_IGNORED_BY_STOCK: dict[str, Any] = {
    "window_size": None,
    "softmax_type": "vanilla",
    "qk_layernorm": False,
}


def _renamed(name: str, table: Mapping[str, str]) -> str:
    for old, new in table.items():
        name = re.sub(old, new, name)
    return name


def tensors_in(state: Mapping[str, Any], prefix: str = "") -> dict[str, Tensor]:
    """Under core's names. Legacy nests its state, where core's is flat already."""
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
    return _renamed(_renamed(name, _OLDER_NAMES).replace("layernorm.", "norm."), _CORE_NAMES)


def is_legacy(args: Mapping[str, Any]) -> bool:
    return args.get("use_legacy_models", not args.get("use_mcore_models", True))


def as_stock_computed(args: Mapping[str, Any]) -> dict[str, Any]:
    """What held in spite of these arguments, if stock's legacy model saved them."""
    if not is_legacy(args) or "use_partial_rope" in args:  # we and ModelLink have that option
        return {}
    held = {name: off for name, off in _IGNORED_BY_STOCK.items() if args.get(name, off) != off}
    if args.get("position_embedding_type") == "rope":
        held |= {"rotary_base": 10000, "use_rope_scaling": False}
    if args.get("num_experts"):
        held |= {"moe_router_load_balancing_type": "sinkhorn"}
    return held


def core_arguments(saved: Mapping[str, Any]) -> dict[str, Any]:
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
