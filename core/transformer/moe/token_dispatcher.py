"""The dispatchers, which bring each token's copies to their experts and back.

They take a fixed number of operations however many experts there are, and at most one host sync.
They sort the copies by key. A key is the place of the chosen expert in the order in which the
ranks, and then each rank's experts, take their rows. A dropped choice has the key after the last.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from megatron.core.tensor_parallel import all_to_all, reduce_scatter_to_sequence_parallel_region
from megatron.core.transformer.moe import token_dispatcher as upstream
from megatron.core.transformer.moe.moe_utils import get_capacity
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_npu import compat
from megatron_npu.features import param_gather
from megatron_npu.layers.gathers import Gather
from megatron_npu.layers.grouped_linear import ExpertsLastFirst
from megatron_npu.ops.groups import Groups
from megatron_npu.ops.permutation import Permutation
from megatron_npu.ops.transfer import ToHost
from megatron_npu.patching import Patcher, overrides
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig


@functools.cache
def _keys_of_experts(experts: int, local: int, last_first: bool, device: torch.device) -> Tensor:
    """Return the key of each expert, where each rank has `local` of them."""
    with torch.inference_mode(False):
        keys = torch.arange(experts, dtype=torch.int32).view(-1, local)
        return (keys.flip(1) if last_first else keys).flatten().to(device)


def _count(keys: Tensor, below: int) -> Tensor:
    """Count each key under `below`, ignoring `below` itself. `bincount` would be a host sync."""
    ones = torch.ones(keys.numel(), dtype=torch.float32, device=keys.device)
    return ones.new_zeros(below + 1).index_add_(0, keys.flatten(), ones)[:below].int()


class _Dispatcher:
    """What both dispatchers share. Megatron's own base class holds the config and the groups."""

    config: TransformerConfig
    num_local_experts: int
    ep_group: ProcessGroup
    tp_group: ProcessGroup
    tp_ep_group: ProcessGroup
    has_our_experts: Callable[[], bool] = bool  # which the layer sets

    @property
    def _pads(self) -> bool:
        return self.config.moe_pad_expert_input_to_capacity

    @property
    def experts_last_first(self) -> bool:
        """Whether the rows go in the order in which our grouped experts' weights lie in memory."""
        return self.has_our_experts()

    @property
    def _drops(self) -> bool:
        """Whether dropped choices lose their rows.

        On one rank they keep them, with a weight of 0, because counting the rest is a host sync.
        """
        is_limited = self.config.moe_expert_capacity_factor is not None
        return self._pads or (is_limited and self.ep_group.size() > 1)

    def _choices(self, routing_map: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and the weights of each token's choices, both [tokens, choices]."""
        experts = routing_map.shape[1]
        keys = _keys_of_experts(
            experts, self.num_local_experts, self.experts_last_first, probs.device
        )
        if self._pads:  # padding may give a token any number of experts
            return torch.where(routing_map, keys, experts), probs
        is_chosen, chosen = routing_map.float().topk(self.config.moe_router_topk)
        keys = keys.index_select(0, chosen.flatten()).view_as(chosen)
        if self._drops:
            keys = keys.masked_fill(is_chosen == 0, experts)
        return keys, probs.gather(1, chosen)

    def _capacity(self, tokens: int) -> int:
        """Return how many rows an expert takes from a rank that has this many tokens."""
        choices, config = tokens * self.config.moe_router_topk, self.config
        return min(
            tokens, get_capacity(choices, config.num_moe_experts, config.moe_expert_capacity_factor)
        )

    def _permutation(self, keys: Tensor, like: Tensor, kept: int | None = None) -> Permutation:
        return Permutation(keys, like, kept, fused=options.fuses(self.config, "permutation"))

    def _gather(self, x: Tensor) -> Gather:
        overlap = options.value(self.config, "moe_permutation_async_comm")
        return Gather(x, self.tp_ep_group, overlap=overlap)

    def _tokens_per_expert(self, on_device: Tensor, on_host: Tensor | None) -> Any:
        if self.experts_last_first:
            return ExpertsLastFirst(on_device, None if on_host is None else on_host.tolist())
        return on_device if on_host is None else on_host

    # Megatron 0.12 takes the three steps of each direction in one call.

    @overrides(compat.DISPATCHES_IN_ONE_CALL)
    def token_permutation(
        self: Any, hidden_states: Tensor, probs: Tensor, routing_map: Tensor
    ) -> Any:
        """Bring the tokens to this rank's experts."""
        prepared = self.dispatch_preprocess(hidden_states, routing_map, probs)
        return self.dispatch_postprocess(*self.token_dispatch(*prepared))

    @overrides(compat.DISPATCHES_IN_ONE_CALL)
    def token_unpermutation(self: Any, hidden_states: Tensor, bias: Tensor | None = None) -> Any:
        """Bring the experts' outputs back to their tokens."""
        assert bias is None, "This release's dispatchers take no bias of the experts."
        combined = self.token_combine(self.combine_preprocess(hidden_states))
        return self.combine_postprocess(combined), None


class MoEAllGatherTokenDispatcher(_Dispatcher, upstream.MoEAllGatherTokenDispatcher):
    """Every rank all-gathers all tokens, and keeps the copies for its own experts."""

    @overrides(compat.DISPATCHES_IN_STEPS)
    def dispatch_preprocess(
        self, hidden_states: Tensor, routing_map: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Turn the routing into keys, and start to all-gather them."""
        self.hidden_shape = hidden_states.shape
        keys, weights = self._choices(routing_map, probs)
        self._gathers = [self._gather(keys)]
        return hidden_states.reshape(-1, self.hidden_shape[-1]), weights

    @overrides(compat.DISPATCHES_IN_STEPS)
    def token_dispatch(self, hidden_states: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        """Start to all-gather the tokens and their weights."""
        self._gathers += [self._gather(hidden_states), self._gather(probs)]
        return self._gathers[1].result, self._gathers[2].result

    @overrides(compat.DISPATCHES_IN_STEPS)
    def dispatch_postprocess(
        self, hidden_states: Tensor, probs: Tensor
    ) -> tuple[Tensor, Any, Tensor]:
        """Return this rank's rows in its experts' order, their counts and their weights."""
        all_keys, all_tokens, all_probs = self._gathers
        self._gathers = []
        keys, local, on_host = all_keys.wait(), self.num_local_experts, None
        if self.ep_group.size() > 1:
            keys = keys - self.ep_group.rank() * local
            keys = keys.masked_fill((keys < 0) | (keys > local), local)
        counts = _count(keys, local)
        if self._pads:
            ranks = self.tp_ep_group.size()
            on_host = torch.full((local,), ranks * self._capacity(len(keys) // ranks), device="cpu")
        elif self.ep_group.size() > 1:
            on_host = counts.cpu()
        kept = None if on_host is None else int(on_host.sum())
        self._sorting = self._permutation(keys, hidden_states, kept)
        self._probs_dtype = probs.dtype

        all_tokens.wait()
        rows = self._sorting.permute(hidden_states)
        all_probs.wait()
        return rows, self._tokens_per_expert(counts, on_host), self._sorting.permute_choices(probs)

    @overrides(compat.DISPATCHES_IN_STEPS)
    def combine_preprocess(self, hidden_states: Tensor) -> Tensor:
        """Sum the outputs of this rank's experts for each token."""
        return self._sorting.unpermute(hidden_states)

    @overrides(compat.DISPATCHES_IN_STEPS)
    def token_combine(self, hidden_states: Tensor) -> Tensor:
        """Reduce-scatter those sums, so that each rank has its own tokens."""
        if self.tp_ep_group.size() == 1:
            return hidden_states
        summands = hidden_states.to(self._probs_dtype)  # an fp32 router asks for an fp32 sum
        total = reduce_scatter_to_sequence_parallel_region(summands, group=self.tp_ep_group)
        return total.to(hidden_states.dtype)

    @overrides(compat.DISPATCHES_IN_STEPS)
    def combine_postprocess(self, hidden_states: Tensor) -> Tensor:
        return hidden_states.view(self.hidden_shape)


class MoEAlltoAllTokenDispatcher(_Dispatcher, upstream.MoEAlltoAllTokenDispatcher):
    """Each copy goes to its expert's rank, and from there to that expert's other tensor ranks.

    Under `moe_shared_expert_overlap` it also runs the shared experts, on their own stream.
    """

    _arriving_on_host: Tensor | None
    _counts: ToHost | None
    _sent: list[int] | None
    _received: list[int] | None

    @overrides(compat.DISPATCHES_IN_STEPS)
    def dispatch_preprocess(
        self, hidden_states: Tensor, routing_map: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Sort the tokens' copies by their keys, and plan the all-to-all."""
        self.hidden_shape = hidden_states.shape
        if (shared := self.shared_experts) is not None:
            param_gather.wait_for(shared)
            hidden_states.record_stream(shared.stream)
            shared.pre_forward_comm(hidden_states)
        tokens = hidden_states.reshape(-1, self.hidden_shape[-1])
        keys, weights = self._choices(routing_map, probs)
        counts = self._gather(_count(keys, routing_map.shape[1]))
        kept = None
        if self._drops:
            self._fetch_counts(counts, len(tokens))
            kept = self._plan()
        self._outbound = self._permutation(keys, tokens, kept)
        if not self._drops:
            self._fetch_counts(counts, len(tokens))
        return self._outbound.permute(tokens), self._outbound.permute_choices(weights)

    def _fetch_counts(self, counts: Gather, tokens: int) -> None:
        """Start to bring the counts of all ranks to the host, if it needs them."""
        ep, tp = self.ep_group, self.tp_group
        # By the sender's expert rank and tensor rank, the receiver's expert rank, and its expert.
        everyone = counts.wait().view(ep.size(), tp.size(), ep.size(), self.num_local_experts)
        self._arriving = everyone[:, :, ep.rank()].transpose(0, 1)
        self._arriving_on_host = self._sent = self._received = self._counts = None
        if self._pads:
            capacity = self._capacity(tokens)
            self._counts = ToHost(torch.full(everyone.shape, capacity, device="cpu"))
        elif self.tp_ep_group.size() > 1:
            self._counts = ToHost(everyone)

    def _plan(self) -> int | None:
        """Settle who sends how many rows to whom, and return how many this rank sends.

        This is the layer's one host sync. It comes as late as it can, so that the host first
        launches whatever else there is, such as another micro-batch's backward pass.
        """
        if self._counts is not None:
            on_host, self._counts = self._counts.wait(), None
            own, tensor_rank = self.ep_group.rank(), self.tp_group.rank()
            self._arriving_on_host = arriving = on_host[:, :, own].transpose(0, 1)
            self._sent = on_host[own, tensor_rank].sum(1).tolist()
            self._received = arriving[tensor_rank].sum(1).tolist()
            self._shared = arriving.sum((1, 2)).tolist()
        return None if self._sent is None else sum(self._sent)

    @overrides(compat.DISPATCHES_IN_STEPS)
    def token_dispatch(
        self, permutated_local_input_tokens: Tensor, permuted_probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Send the copies and their weights to their experts' ranks."""
        self._plan()
        splits = self._received, self._sent
        self._let_shared_experts_start()
        tokens = all_to_all(self.ep_group, permutated_local_input_tokens, *splits)
        if self.shared_experts is not None:
            self.shared_experts.linear_fc1_forward_and_act(tokens)
        return tokens, all_to_all(self.ep_group, permuted_probs, *splits)

    def _let_shared_experts_start(self) -> None:
        """Their next GEMM is to run beside the all-to-all, and not beside the work before it."""
        if self.shared_experts is not None:
            self.shared_experts.stream.wait_stream(torch.cuda.current_stream())

    @overrides(compat.DISPATCHES_IN_STEPS)
    def dispatch_postprocess(
        self, global_input_tokens: Tensor, global_probs: Tensor
    ) -> tuple[Tensor, Any, Tensor]:
        """Return the received rows in the experts' order, their counts and their weights."""
        hidden_states, probs = global_input_tokens, global_probs
        if (tp := self.tp_group.size()) > 1:
            # An all-gather of unequal parts, which not every backend has.
            hidden_states, probs = (
                all_to_all(self.tp_group, torch.cat([x] * tp), self._shared, [len(x)] * tp)
                for x in (hidden_states, probs)
            )
        self._inbound = None
        if self.tp_ep_group.size() > 1 and self.num_local_experts > 1:
            chunks = Groups(self._arriving.flatten()).index_of_rows(len(hidden_states))
            self._inbound = self._permutation(
                chunks[:, None] % self.num_local_experts, hidden_states
            )
            hidden_states = self._inbound.permute(hidden_states)
            probs = self._inbound.permute_choices(probs)
        on_host = None if self._arriving_on_host is None else self._arriving_on_host.sum((0, 1))
        return (
            hidden_states,
            self._tokens_per_expert(self._arriving.sum((0, 1), dtype=torch.int32), on_host),
            probs,
        )

    @overrides(compat.DISPATCHES_IN_STEPS)
    def combine_preprocess(self, hidden_states: Tensor) -> Tensor:
        """Restore the order of arrival, and sum over the experts' tensor-parallel ranks."""
        if self._inbound is not None:
            hidden_states = self._inbound.unpermute(hidden_states)
        if (tp := self.tp_group.size()) > 1:
            own = self._shared[self.tp_group.rank()]
            parts = all_to_all(self.tp_group, hidden_states, [own] * tp, self._shared)
            hidden_states = parts.view(tp, own, parts.shape[1]).sum(0)
        return hidden_states

    @overrides(compat.DISPATCHES_IN_STEPS)
    def token_combine(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Send the outputs back to the ranks of their tokens."""
        self._let_shared_experts_start()
        outputs = all_to_all(self.ep_group, hidden_states, self._sent, self._received)
        if self.shared_experts is not None:
            self.shared_experts.linear_fc2_forward(outputs)
            self.shared_experts.post_forward_comm()
        return outputs

    @overrides(compat.DISPATCHES_IN_STEPS)
    def combine_postprocess(self, permutated_local_input_tokens: Tensor) -> Tensor:
        """Sum the copies of each token, and add the output of overlapped shared experts."""
        if options.get(self.config, "overlap_moe_expert_parallel_comm"):
            self._outbound.record_stream(torch.cuda.current_stream())
        output = self._outbound.unpermute(permutated_local_input_tokens).view(self.hidden_shape)
        return output if self.shared_experts is None else output + self.shared_experts.get_output()


def patch(patcher: Patcher) -> None:
    for dispatcher in (MoEAllGatherTokenDispatcher, MoEAlltoAllTokenDispatcher):
        patcher.replace(
            f"megatron.core.transformer.moe.token_dispatcher.{dispatcher.__name__}",
            dispatcher,
            why="Dispatch tokens with fused permutations, and at most one host sync",
        )
