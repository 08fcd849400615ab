"""The distributed optimizer: gather each bucket once, and load only state that fits."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from megatron.core.transformer.moe.moe_layer import MoELayer

from megatron_npu.core.extensions.transformer_engine.layers import transformer_impl
from megatron_npu.errors import CheckpointError
from megatron_npu.ops import flat
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases
from megatron_npu.stubs.adam import FusedAdam

# These formats hold the state by its position in the gradient buffer, and not by name.
POSITIONAL_FORMATS = ("dp_reshardable", "dp_zero_gather_scatter", "fully_sharded_bucket_space")
_RECORD, _RECORD_VERSION = "megatron_npu", 1
_GROUP_KEYS = ("wd_mult", "lr_mult", "is_expert_parallel", "is_decoupled_lr")

_gathering: ContextVar[str | None] = ContextVar("gathering", default=None)


@contextmanager
def _gathering_only(kind: str | None) -> Iterator[None]:
    token = _gathering.set(kind or _gathering.get())
    try:
        yield
    finally:
        _gathering.reset(token)


def _kind(params: Iterable[Any]) -> str:
    """A buffer holds either dense parameters or experts'."""
    return "dense" if getattr(next(iter(params), None), "allreduce", True) else "moe"


def step_with_ready_grads(
    original: Callable[..., bool], self: Any, *args: Any, **kwargs: Any
) -> bool:
    kinds = {_kind(buffer.params) for buffer in getattr(self, "buffers", None) or ()}
    with _gathering_only(kinds.pop() if len(kinds) == 1 else None):
        return original(self, *args, **kwargs)


def start_param_sync(
    original: Callable[..., None],
    self: Any,
    *args: Any,
    dense_or_moe_group: str | None = None,
    **kwargs: Any,
) -> None:
    if dense_or_moe_group not in (None, "dense", "moe"):
        raise ValueError(
            f"dense_or_moe_group is 'dense', 'moe' or None, not {dense_or_moe_group!r}."
        )
    with _gathering_only(dense_or_moe_group):
        original(self, *args, **kwargs)


def start_bucket_sync(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    if _gathering.get() in (None, _kind(self.params)):
        original(self, *args, **kwargs)


def copy_main_params_to_model_params(original: Callable[[Any], None], self: Any) -> None:
    # The shards are views of the model's weights, so in fp32 there is nothing to copy.
    mains = getattr(self, "shard_fp32_from_float16_groups", None)
    if mains is None or not isinstance(self.optimizer, FusedAdam):  # FSDP, or a stub
        original(self)
        return
    for shards, main_shards in zip(self.shard_float16_groups, mains, strict=True):
        flat.copy_(shards, main_shards)


def state_dict(original: Callable[[Any], dict[str, Any]], self: Any) -> dict[str, Any]:
    state = original(self)
    if "optimizer" in state:  # stock reads only the parameter groups in there
        record = {
            "version": _RECORD_VERSION,
            "transformer_impl": transformer_impl(self.model_chunks),
            "grouped_experts": _has_grouped_experts(self.model_chunks),
        }
        state["optimizer"][_RECORD] = record
    return state


def load_state_dict(original: Callable[..., None], self: Any, state_dict: dict[str, Any]) -> None:
    record = state_dict.get("optimizer", {}).get(_RECORD, {})
    if record.get("version", _RECORD_VERSION) > _RECORD_VERSION:
        raise CheckpointError(
            "A newer megatron_npu saved this optimizer's state. Upgrade, or pass --no-load-optim."
        )
    if state_dict.get("param_state_sharding_type") in POSITIONAL_FORMATS:
        refuse_other_order(record.get("transformer_impl"), transformer_impl(self.model_chunks))
        refuse_other_experts(record.get("grouped_experts"), _has_grouped_experts(self.model_chunks))
    original(self, state_dict)


def set_main_param_and_states(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with torch.no_grad():
        original(*args, **kwargs)


def refuse_other_order(saved_impl: str | None, our_impl: str | None) -> None:
    if saved_impl and our_impl and saved_impl != our_impl:
        raise CheckpointError(
            f"This checkpoint holds the optimizer's state by position, for {saved_impl} layers, "
            f"and {our_impl} layers order their parameters differently. Pass --transformer-impl "
            f"{saved_impl}, or --no-load-optim to take only the weights."
        )


def _has_grouped_experts(models: Iterable[torch.nn.Module]) -> bool | None:
    layers = (module for model in models for module in model.modules())
    kinds = (not hasattr(m.experts, "local_experts") for m in layers if isinstance(m, MoELayer))
    return next(kinds, None)


def refuse_other_experts(saved_grouped: bool | None, our_grouped: bool | None) -> None:
    if None not in (saved_grouped, our_grouped) and saved_grouped != our_grouped:
        raise CheckpointError(
            "This checkpoint holds the optimizer's state by position, and grouped and sequential "
            f"experts order their parameters differently. Turn --moe-grouped-gemm "
            f"{'on' if saved_grouped else 'off'}, or pass --no-load-optim to take only the weights."
        )


def load_groups_by_identity(
    original: Callable[..., None], self: Any, state_dict: dict[str, Any]
) -> None:
    saved = {_identity(group): group for group in state_dict["optimizer"]["param_groups"]}
    wanted = [_identity(group) for group in self.optimizer.param_groups]
    if missing := [identity for identity in wanted if identity not in saved]:
        group = dict(zip(_GROUP_KEYS, missing[0], strict=True))
        raise CheckpointError(
            f"The checkpoint has no parameter group with {group}. Resume with the settings that "
            "saved it, or pass --no-load-optim."
        )
    groups = [saved[identity] for identity in wanted]
    original(self, {**state_dict, "optimizer": {**state_dict["optimizer"], "param_groups": groups}})


def _identity(group: dict[str, Any]) -> tuple[Any, ...]:
    # NeMo renames some of the keys.
    names = [key if key in group else f"pre_{key}" for key in _GROUP_KEYS]
    if absent := [key for key, name in zip(_GROUP_KEYS, names, strict=True) if name not in group]:
        raise CheckpointError(f"A parameter group lacks {absent[0]}. Pass --no-load-optim.")
    return tuple(group[name] for name in names)


def patch(patcher: Patcher) -> None:
    module = "megatron.core.optimizer.distrib_optimizer"
    optimizer = f"{module}.DistributedOptimizer"
    patcher.add(
        module,
        {"Adam": FusedAdam, "HAVE_APEX_OR_TE": True, "USING_TE_OPTIMIZER": True},
        why="The distributed optimizer saves and resumes our Adam as it does TE's",
    )

    why = "The dense and the expert optimizer would each gather every bucket"
    ddp = "megatron.core.distributed.DistributedDataParallel"
    buckets = "megatron.core.distributed.param_and_grad_buffer._ParamAndGradBucketGroup"
    patcher.wrap(f"{optimizer}.step_with_ready_grads", step_with_ready_grads, why=why)
    patcher.wrap(f"{ddp}.start_param_sync", start_param_sync, why=why)
    patcher.wrap(f"{buckets}.start_param_sync", start_bucket_sync, why=why)

    patcher.wrap(
        f"{optimizer}._copy_main_params_to_model_params",
        copy_main_params_to_model_params,
        why="Small weights are copied from their main copies together",
    )

    why = "Optimizer state saved by position loads only into layers of the same order"
    patcher.wrap(f"{optimizer}.state_dict", state_dict, why=why)
    patcher.wrap(f"{optimizer}.load_state_dict", load_state_dict, why=why)
    patcher.wrap(
        f"{optimizer}.load_state_dict",
        load_groups_by_identity,
        why="Matching parameter groups by position can restore the wrong weight decay",
        releases=Releases(before="0.14"),
    )
    patcher.wrap(
        f"{optimizer}._set_main_param_and_optimizer_states",
        set_main_param_and_states,
        why="In fp32 a shard is a view of its parameter, and loading it fails in autograd",
    )
