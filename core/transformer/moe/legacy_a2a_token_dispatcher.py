"""The dispatcher `alltoall_seq`, which Megatron removed in 0.13."""

from torch import Tensor

from megatron_npu import compat
from megatron_npu.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from megatron_npu.patching import Patcher


class MoEAlltoAllSEQTokenDispatcher(MoEAlltoAllTokenDispatcher):
    """Every tensor-parallel rank routes the whole sequence, and sends only its own part."""

    _pads = False  # a part of the sequence has no fixed share of an expert's capacity

    def dispatch_preprocess(
        self, hidden_states: Tensor, routing_map: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Keep this rank's part of the routing, and go on as `alltoall` does."""
        size, rank = self.tp_group.size(), self.tp_group.rank()
        routing_map, probs = routing_map.chunk(size)[rank], probs.chunk(size)[rank]
        if self.config.moe_pad_expert_input_to_capacity:
            routing_map = routing_map & (probs != 0)
        return super().dispatch_preprocess(hidden_states, routing_map, probs)


def patch(patcher: Patcher) -> None:
    patcher.replace(
        "megatron.core.transformer.moe.legacy_a2a_token_dispatcher.MoEAlltoAllSEQTokenDispatcher",
        MoEAlltoAllSEQTokenDispatcher,
        why="Dispatch tokens with fused permutations, and at most one host sync",
        releases=compat.HAS_ALLTOALL_SEQ,
    )
