"""The gated delta net of Qwen3-Next: Megatron's module, on our operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from megatron_npu import compat
from megatron_npu.core.ssm.gated_delta_net import common
from megatron_npu.features import param_gather
from megatron_npu.features.offload import activations
from megatron_npu.layers.attention_mask import document_lengths
from megatron_npu.patching import Patcher, shadowing

if TYPE_CHECKING:
    from megatron.core.ssm.gated_delta_net import GatedDeltaNet


def set_up(original: Callable[[Any], None], self: GatedDeltaNet) -> None:
    """Take our delta rule whichever is asked for. It is deterministic, and takes packed input."""
    with shadowing(self.config, deterministic_mode=False, gdn_kernel_backend="fla"):
        original(self)


def forward(
    original: Callable[..., Any],
    self: GatedDeltaNet,
    hidden_states: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run the layer, with the documents apart whose lengths stand in the place of the mask."""
    param_gather.wait_for(self)  # it reads the convolution's weight, and never calls that module
    with (
        shadowing(self.config, deterministic_mode=False),
        common.in_documents(document_lengths(attention_mask)),
    ):
        return activations.of_whole_attention(
            self, lambda x: original(self, x, attention_mask, *args, **kwargs), hidden_states
        )


def patch(patcher: Patcher) -> None:
    module, releases = "megatron.core.ssm.gated_delta_net.gdn", compat.HAS_ATTENTION_VARIANTS
    patcher.supply(
        module,
        {
            "causal_conv1d": common.causal_conv1d,
            "chunk_gated_delta_rule": common.chunk_gated_delta_rule,
        },
        why="The convolution and the delta rule in PyTorch's operators",
        releases=releases,
    )
    patcher.wrap(
        f"{module}.GatedDeltaNet._setup_variant_attrs",
        set_up,
        why="Megatron's own form loops over tokens, and takes no packed input",
        releases=releases,
    )
    patcher.wrap(
        f"{module}.GatedDeltaNet.{compat.delta_net_forward()}",
        forward,
        why="--pack and --reset-attention-mask start each document from an empty state",
        releases=releases,
    )
