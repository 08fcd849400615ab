"""Honour a host that has replaced one of Megatron's functions which we would not call.

A fused operator computes what Megatron's own function does. So where that function is no longer
Megatron's, the operator is switched off. What we bypass in any case is refused.
"""

import functools
import inspect
import sys
from typing import TYPE_CHECKING

from megatron_npu.errors import Problems, UnsupportedError
from megatron_npu.log import notice
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig

# Each is a module under megatron.core, and a name in it.
PACKED_ROPE = "models.common.embeddings.rope_utils:_apply_rotary_pos_emb_thd"
BALANCING_LOSS = "transformer.moe.router:switch_load_balancing_loss_func"
ROPE = "models.common.embeddings.rope_utils:_apply_rotary_pos_emb_bshd"
_FUSED_AWAY = {
    "rotary": (ROPE,),
    "swiglu": ("fusions.fused_bias_swiglu:swiglu", "fusions.fused_bias_swiglu:bias_swiglu"),
    "cross_entropy": (
        "tensor_parallel:vocab_parallel_cross_entropy",
        "tensor_parallel.cross_entropy:vocab_parallel_cross_entropy",
        "models.common.language_module.language_module:fused_vocab_parallel_cross_entropy",
    ),
    "attention": ("transformer.dot_product_attention:attention_mask_func",),
}
_IN_THE_DISPATCHERS = tuple(
    f"transformer.moe.token_dispatcher:{name}"
    for name in (
        "permute",
        "unpermute",
        "sort_chunks_by_idxs",
        "MoEAlltoAllTokenDispatcher.preprocess",
    )
)
# It only corrects the count of rows for a token with fewer experts, which ours send with no weight.
_NEEDLESS = "verl.utils.megatron.router_replay_patch"


def replacer_of(target: str) -> str | None:
    """Return the module that has put its own function in this place, if one has."""
    module, _, path = target.partition(":")
    found = sys.modules.get(f"megatron.core.{module}")
    for name in path.split("."):
        found = getattr(found, name, None)
    return foreign_home(found)


def foreign_home(function: object) -> str | None:
    """Return where a function's code lives, unless that is Megatron, PyTorch or megatron_npu.

    It goes by the code's globals, because `functools.wraps` disguises a host's wrapper.
    """
    while isinstance(function, functools.partial):
        function = function.func
    if inspect.ismethod(function):
        function = function.__func__
    if not inspect.isfunction(function):
        return None
    home = function.__globals__.get("__name__", "")
    return None if home.startswith(("megatron.core.", "megatron_npu.", "torch.")) else home


def check(config: "TransformerConfig") -> Problems:
    """Refuse a replaced function that our token dispatchers do without."""
    for target in _IN_THE_DISPATCHERS if config.num_moe_experts else ():
        if (home := replacer_of(target)) not in (None, _NEEDLESS):
            yield UnsupportedError(
                f"{home} has replaced Megatron's {target.partition(':')[2]}, which our token "
                "dispatchers never call. Turn off the host's feature that does so."
            )


def resolve(config: "TransformerConfig") -> None:
    """Switch off each fused operator that would bypass a replaced function."""
    for operator, targets in _FUSED_AWAY.items():
        for target in targets if options.fuses(config, operator) else ():
            if home := replacer_of(target):
                name = target.partition(":")[2]
                notice(f"{home} has replaced Megatron's {name}, so the fused {operator} is off.")
                config.disable_ops = [*(config.disable_ops or ()), operator]
