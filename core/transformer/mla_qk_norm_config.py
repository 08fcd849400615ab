"""The choice of MLA's norms."""

from collections.abc import Callable
from typing import Any

from megatron.core.transformer.identity_op import IdentityOp

from megatron_npu.patching import Patcher, shadowing
from megatron_npu.releases import Releases


def resolve_norms(original: Callable[..., dict[str, Any]], self: Any) -> dict[str, Any]:
    """Choose the classes of MLA's norms, and under `mla_plain_query` give the queries none."""
    if self.has_q_lora or not self.config.mla_plain_query:
        return original(self)
    with shadowing(self, has_q_lora=True):
        classes = original(self)
    projection = self.submodules.linear_q_proj or self.linear_impl
    return classes | {"linear_q_proj": projection, "q_layernorm": IdentityOp}


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.transformer.mla_qk_norm_config.QKNormConfigResolver.resolve",
        resolve_norms,
        why="--mla-plain-query",
        releases=Releases(since="0.19"),
    )
