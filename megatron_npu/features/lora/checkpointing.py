"""Training with LoRA loads the base model once, and saves and resumes the adapters alone."""

import functools
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from megatron_npu import compat
from megatron_npu.checkpoints.formats.adapter import Adapter, read_adapter
from megatron_npu.checkpoints.formats.detection import format_of
from megatron_npu.checkpoints.formats.torch_dist import is_checkpoint
from megatron_npu.checkpoints.formats.torch_file import Files
from megatron_npu.checkpoints.huggingface.reader import open_weights
from megatron_npu.checkpoints.source import Lora, Source
from megatron_npu.checkpoints.weights import load_any_format
from megatron_npu.errors import CheckpointError, OptionError
from megatron_npu.features.lora.models import is_adapter
from megatron_npu.log import notice
from megatron_npu.patching import shadowing
from megatron_npu.settings import options


def candidate(args: Namespace, load: str | None) -> Lora | None:
    """Say whether the run trains adapters. One that it resumes brings its own settings."""
    named = options.value(args, "lora_load")
    adapter = read_adapter(named or load)
    if named and not adapter:
        raise OptionError(f"--lora-load {named} has no adapter.json. Name a LoRA run's --save.")
    if adapter and (named or is_checkpoint(Path(str(load)))):
        _adopt_settings(args, adapter, str(named or load))
    if args.lora_target_modules:
        return Lora(adapter, named)
    if saved := read_adapter(args.save):
        raise OptionError(f"--save {args.save} is for an adapter of {saved.base}. Name another.")
    return None


def _adopt_settings(args: Namespace, adapter: Adapter, folder: str) -> None:
    for name, saved in adapter.settings.items():
        given = options.value(args, name)
        if given != options.default(name) and sorted(_listed(given)) != sorted(_listed(saved)):
            raise CheckpointError(
                f"The adapter in {folder} has {name}={saved}, and not {given}. Leave that flag out."
            )
        setattr(args, name, saved)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def load_base(chunks: Sequence[nn.Module], source: Source, args: Namespace) -> None:
    """Load the frozen weights, and mark --save as an adapter of them.

    This may follow the optimizer's set-up, as frozen weights have no main copies in it.
    """
    assert source.folder is not None
    load_any_format(chunks, source.folder, lambda key: not is_adapter(key))
    notice(
        f"Loaded the base model from {source.folder}. What Megatron says about checkpoints from "
        "here on, such as that it starts from random weights, concerns only the adapters."
    )
    digest = _digest(source.folder)
    resumed = read_adapter(args.load) if args.load and is_checkpoint(Path(args.load)) else None
    if resumed and resumed.base_digest not in ("", digest):
        raise resumed.other_base(source.folder)
    if args.save and dist.get_rank() == 0:
        settings = args.lora_target_modules, args.lora_r, args.lora_alpha
        adapter = Adapter(str(source.folder), source.base_fingerprint, *settings, digest)
        adapter.write(Path(args.save))
        _warn_of_a_lost_optimizer(chunks, args)


def _warn_of_a_lost_optimizer(first_ranks_chunks: Sequence[nn.Module], args: Namespace) -> None:
    is_at_risk = compat.SAVES_THE_FIRST_RANKS_PARAM_GROUPS and args.ckpt_format == "torch_dist"
    weights = (weight for chunk in first_ranks_chunks for weight in chunk.parameters())
    if is_at_risk and not any(weight.requires_grad for weight in weights):
        notice(
            "The first pipeline stage has no adapter, so this Megatron saves an optimizer that it "
            "cannot resume. Pass --ckpt-format torch, or upgrade to Megatron 0.14."
        )


def _digest(base: Path) -> str:
    """Have the first rank hash the base for all, since that reads gigabytes."""
    shared = [""]
    if dist.get_rank() == 0:
        shared = [(Files(base) if format_of(base) == "torch" else open_weights(base)).digest()]
    dist.broadcast_object_list(shared)
    return shared[0]


@contextmanager
def saving_only_adapters(chunks: Sequence[nn.Module]) -> Iterator[None]:
    """Within this, the chunks' state dicts leave the frozen weights out."""
    with ExitStack() as stack:
        for chunk in chunks:
            for name in ("sharded_state_dict", "state_dict_for_save_checkpoint"):
                if hasattr(chunk, name):
                    filtered = functools.partial(_adapters_of, getattr(chunk, name))
                    stack.enter_context(shadowing(chunk, **{name: filtered}))
        yield


def _adapters_of(state_dict: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    return _only_adapters(state_dict(*args, **kwargs))


def _only_adapters(state: dict[str, Any]) -> dict[str, Any]:
    """Legacy nests its state, and needs the nests even when they are empty."""
    return {
        key: _only_adapters(value) if isinstance(value, dict) else value
        for key, value in state.items()
        if is_adapter(key) or (isinstance(value, dict) and "_extra_state" not in key)
    }
