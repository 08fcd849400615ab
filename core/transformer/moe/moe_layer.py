"""The sparse layer: Megatron's, with our dispatchers and our grouped products inside."""

from collections.abc import Callable
from typing import Any

from megatron_npu.core.extensions.grouped_linear import TEGroupedLinear
from megatron_npu.core.transformer.moe import experts, router, token_dispatcher
from megatron_npu.errors import CheckpointError
from megatron_npu.patching import Patcher

_EXPERT_WEIGHTS = {
    "sequential experts: leave --moe-grouped-gemm off": "local_experts.0.linear_fc1.weight",
    "grouped experts: pass --moe-grouped-gemm": "linear_fc1.weight0",
    "local grouped experts: pass --moe-grouped-gemm --transformer-impl local": "weight1",
}


def layer_init(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    linear = getattr(self.experts, "linear_fc1", None)
    self.token_dispatcher.experts_last_first = isinstance(linear, TEGroupedLinear)


def load_from_state_dict(
    original: Callable[..., None],
    self: Any,
    state_dict: Any,
    prefix: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(self, state_dict, prefix, *args, **kwargs)
    # Megatron retries a failed load with strict=False, which would leave the experts untrained.
    ours = dict(self.experts.named_parameters())
    for kind, name in _EXPERT_WEIGHTS.items():
        if f"{prefix}experts.{name}" in state_dict and name not in ours:
            raise CheckpointError(
                f"These weights are named for {kind}. Only torch_dist checkpoints load into "
                "another kind of experts."
            )


def patch_moe(patcher: Patcher) -> None:
    router.patch(patcher)
    token_dispatcher.patch(patcher)
    experts.patch(patcher)
    layer = "megatron.core.transformer.moe.moe_layer.MoELayer"
    patcher.wrap(
        f"{layer}.__init__", layer_init, why="Tokens arrive in the order of the experts' weights"
    )
    patcher.wrap(
        f"{layer}._load_from_state_dict",
        load_from_state_dict,
        why="A torch-format file loads only into the kind of experts that saved it",
    )
