"""Choose the ranks that share a layer's sequences, and the collectives by which they attend."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

from megatron.core import parallel_state
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_npu.errors import OptionError, UnsupportedError
from megatron_npu.log import notice
from megatron_npu.ops.attention import CAUSAL, FULL, Spec, attention
from megatron_npu.ops.context_parallel import (
    all_gather_attention,
    ring_attention,
    ulysses_attention,
)
from megatron_npu.ops.packing import Packing
from megatron_npu.settings.attention import comm_type

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig


class ContextParallel:
    """One layer's context-parallel attention: ring, Ulysses, both, or an all-gather of keys."""

    def __init__(
        self,
        config: TransformerConfig,
        name: str | None,
        groups: ProcessGroupCollection | None,
        heads: int,
    ) -> None:
        """Check the layer's `cp_comm_type`, which is `name`, against its groups and its heads.

        Without a collection of `groups`, the global ones are used.
        """
        self.comm_type = comm_type(name)
        self.group = getattr(groups, "cp", None) or parallel_state.get_context_parallel_group()
        if self.group.size() != config.context_parallel_size:
            raise OptionError(
                f"The config's context_parallel_size is {config.context_parallel_size}, but its "
                f"group has {self.group.size()} ranks. Pass it to initialize_model_parallel too."
            )
        # The ranks that trade heads by all-to-all (Ulysses), and those that form a ring.
        self.trading: Any = self.group if self.comm_type == "a2a" else None
        self.ring: Any = None if self.comm_type == "a2a" else self.group
        if self.comm_type == "a2a+p2p":
            self.trading, self.ring = self._two_levels(groups)
        if self.trading is not None and heads % self.trading.size():
            raise UnsupportedError(
                f"cp_comm_type={self.comm_type} cannot share a tensor rank's {heads} heads among "
                f"{self.trading.size()} ranks. Use p2p or all_gather."
            )

    def _two_levels(self, groups: ProcessGroupCollection | None) -> list[ProcessGroup]:
        levels = getattr(groups, "hcp", None)
        levels = levels or parallel_state.get_hierarchical_context_parallel_groups(False) or []
        if len(levels) != 2 or math.prod(g.size() for g in levels) != self.group.size():
            raise OptionError(
                "cp_comm_type=a2a+p2p needs two hierarchical_context_parallel_sizes whose product "
                "is context_parallel_size, in initialize_model_parallel too."
            )
        return levels

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, spec: Spec, packing: Packing
    ) -> Tensor:
        """Attend over all ranks' keys. What the chosen way cannot compute goes to all_gather."""
        obstacle = self._obstacle(spec, packing)
        if obstacle and self.comm_type != "all_gather":
            notice(f"cp_comm_type={self.comm_type} has no {obstacle}; using all_gather for that.")
        if obstacle or self.comm_type == "all_gather":
            return all_gather_attention(query, key, value, spec, packing, self.group)
        attend = functools.partial(self._after_trading, packing)
        if self.trading is None:
            return attend(query, key, value, spec)
        traded = Packing.unpadded(*packing.share(self.group.size() // self.trading.size()))
        return ulysses_attention(query, key, value, spec, traded, self.trading, attend)

    def _after_trading(
        self, packing: Packing, query: Tensor, key: Tensor, value: Tensor, spec: Spec
    ) -> Tensor:
        if self.ring is None or self.ring.size() == 1:
            lengths = packing.documents or packing.lengths
            return attention(query, key, value, spec.packed(lengths, lengths))
        return ring_attention(query, key, value, spec, packing, self.ring)

    def _obstacle(self, spec: Spec, packing: Packing) -> str | None:
        """Name the part of this call that only the all-gather computes, if there is one."""
        found = {
            "masks": spec.mask is not None,
            "padding that is not causal": packing.is_padded and spec.window == FULL,
            "sliding window": self.ring is not None and spec.window not in (FULL, CAUSAL),
            "ALiBi": self.ring is not None and bool(spec.slopes),
        }
        return next((name for name, is_found in found.items() if is_found), None)
