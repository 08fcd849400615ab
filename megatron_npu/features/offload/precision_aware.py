"""Adam for Megatron's precision-aware optimizer, which leaves the main weights to it.

It is given the model's own weights, and their gradients in `decoupled_grad`. Its state may be
narrower than fp32, but each update is computed in fp32 and checkpoints get fp32. So they move
freely between this optimizer and the ordinary one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from megatron_npu.errors import UnsupportedError
from megatron_npu.features.offload.blocks import Block, Slice, in_blocks
from megatron_npu.ops import flat, remainders
from megatron_npu.stubs.adam import MOMENTS, FusedAdam

MAIN = "master_param"


class PrecisionAwareAdam(FusedAdam):
    """Has the keywords and the methods that Megatron uses of Transformer Engine's FusedAdam.

    It always holds the main weights and reads decoupled gradients, whatever those keywords say.
    With `store_param_remainders`, a bf16 weight's main copy is itself and 16 more bits.
    """

    def __init__(
        self,
        params: Iterable[Any],
        *,
        master_weights: bool = True,
        use_decoupled_grad: bool = True,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        store_param_remainders: bool = False,
        **settings: Any,
    ) -> None:
        self._dtypes = dict(zip(MOMENTS, (exp_avg_dtype, exp_avg_sq_dtype), strict=True))
        is_unscaled = {*self._dtypes.values()} <= {torch.float32, torch.bfloat16}
        if master_weight_dtype != torch.float32 or not is_unscaled:
            raise UnsupportedError(
                "The precision-aware optimizer needs --main-params-dtype fp32, and moments in fp32 "
                "or bf16."
            )
        super().__init__(params, **settings)
        self._stores_remainders = store_param_remainders
        self._slices: list[list[Slice]] = []  # of each parameter group

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        assert closure is None, "Megatron passes none"
        self.create_state(())
        for group, slices in zip(self.param_groups, self._slices, strict=True):
            group["step"] = int(group.get("step", 0)) + 1
            for each in self._on_the_device(slices):
                self._update_slice(each, group)

    def _update_slice(self, part: Slice, group: dict[str, Any]) -> None:
        own, stored = part.weights(), part.state.get(MAIN)
        weights = _main_weights(flat.joined(own), stored)
        moments = [part.state[name].float() for name in MOMENTS]
        grads = flat.joined(part.gradients()).float()
        self._apply([weights], [grads], [moments[0]], [moments[1]], group)
        for name, moment in zip(MOMENTS, moments, strict=True):
            if moment is not part.state[name]:
                part.state[name].copy_(moment)
        if _is_remainders(stored):
            weights = _keep_remainders(weights, stored)
        flat.copy_(own, flat.parts(weights, own))

    def _on_the_device(self, slices: Sequence[Slice]) -> Iterator[Slice]:
        """Yield the slices, each with its state where an update can change it."""
        return iter(slices)

    def _zeros(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(size, dtype=dtype, device="cuda")

    def create_state(self, params: Iterable[Tensor]) -> None:
        """Create the state of all parameters, and not only of these, unless it exists."""
        if self._slices:
            return
        for group in self.param_groups:
            blocks = [self._block_of(members) for members in in_blocks(group["params"])]
            self._slices.append([each for block in blocks for each in block.slices()])
        self.reload_main_weights()

    def initialize_state(self, param: Tensor, *args: Any) -> None:
        self.create_state([param])

    def _block_of(self, params: list[Tensor]) -> Block:
        dtypes, dtype = dict(self._dtypes), params[0].dtype
        if dtype != torch.float32:
            has_remainders = self._stores_remainders and dtype == torch.bfloat16
            dtypes[MAIN] = torch.int16 if has_remainders else torch.float32
        block = Block(params, dtypes, self._zeros)
        for param, state in block.states():
            self.state[param] = {MAIN: param.detach()} | state  # fp32 is its own main weight
        return block

    @torch.no_grad()
    def reload_main_weights(self) -> None:
        """Make the main weights equal to the model's, which something else has changed."""
        for slices in self._slices:
            for each in self._on_the_device(slices):
                if _is_remainders(stored := each.state.get(MAIN)):
                    stored.zero_()
                elif stored is not None:
                    stored.copy_(flat.joined(each.weights()))

    @torch.no_grad()
    def get_unscaled_state(self, param: Tensor, name: str) -> Tensor:
        """Return a copy in fp32. It is on the host, so that saving takes none of the device."""
        stored = self._stored(param, name)
        if _is_remainders(stored):
            return remainders.join(param.cpu(), stored.cpu())
        return stored.to("cpu", copy=True).float()

    @torch.no_grad()
    def set_scaled_state(self, param: Tensor, name: str, value: Tensor) -> None:
        if name == "padding":  # a mark of the checkpoint's, which some releases pass on
            return
        stored = self._stored(param, name)
        if _is_remainders(stored):
            param.copy_(_keep_remainders(value.cpu().float().contiguous(), stored).to(param.dtype))
        else:
            stored.copy_(value.to(stored.dtype))

    def _stored(self, param: Tensor, name: str) -> Tensor:
        self.create_state(())
        return self.state[param][name]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the groups' settings. Megatron loads the state itself, by `set_scaled_state`."""
        state = self.state
        own = {id(tensor) for tensors in state.values() for tensor in tensors.values()}
        if any(id(x) not in own for each in state_dict["state"].values() for x in each.values()):
            raise UnsupportedError("Load this state through Megatron's distributed optimizer.")
        super().load_state_dict({**state_dict, "state": {}})
        self.state = state


def _is_remainders(stored: Tensor | None) -> TypeGuard[Tensor]:
    return stored is not None and stored.dtype == torch.int16


def _main_weights(own: Tensor, stored: Tensor | None) -> Tensor:
    if _is_remainders(stored):
        return remainders.join(own, stored)
    return own if stored is None else stored


def _keep_remainders(weights: Tensor, stored: Tensor) -> Tensor:
    """Store what bf16 lacks of these weights, and return the rest."""
    rounded, lacking = remainders.split(weights)
    stored.copy_(lacking)
    return rounded
