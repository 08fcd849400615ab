"""Megatron's training loop, with each of our features called from its one place."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from megatron_npu.checkpoints.source import Kind
from megatron_npu.checkpoints.tokenizer import carry_tokenizer
from megatron_npu.checkpoints.weights import load_any_format
from megatron_npu.features import (
    availability,
    documents,
    expert_overlap,
    final_export,
    full_validation,
    profiling,
    throughput,
)
from megatron_npu.features.lora import checkpointing as lora
from megatron_npu.log import notice
from megatron_npu.ops.transfer import TORCH_WITHOUT_BLOCKING
from megatron_npu.patching import ModuleOverlay, Patcher, overriding
from megatron_npu.releases import Releases
from megatron_npu.settings.options import parsed_arguments
from megatron_npu.settings.resolve import is_sharded
from megatron_npu.training.global_vars import weight_source
from megatron_npu.training.models.dist_utils import provide


def pretrain(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        with availability.watching():
            result = original(*args, **kwargs)
    except SystemExit as stop:
        if not stop.code:  # as after --exit-interval or --exit-duration-in-mins
            final_export.run(parsed_arguments())
        raise
    final_export.run(parsed_arguments())
    return result


def get_model(
    original: Callable[..., Any], model_provider_func: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    return original(functools.partial(provide, model_provider_func), *args, **kwargs)


def setup_model_and_optimizer(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Build and load as Megatron does, and then load the weights that it could not."""
    flags = parsed_arguments()
    source = weight_source(flags)
    carry_tokenizer(flags)
    full_validation.remember_the_test_length(flags)
    model, optimizer, scheduler = original(*args, **kwargs)
    documents.examine(model, flags)
    if source.kind is Kind.ADAPTER:
        lora.load_base(model, source, flags)
    elif source.is_ours_to_load and source.folder:
        notice(f"Starting from the weights in {source.folder}, with a new optimizer.")
        if not is_sharded(flags):  # which has loaded them before it sharded them
            load_any_format(model, source.folder)
            if optimizer:
                optimizer.reload_model_params()
    availability.start(model, optimizer, scheduler)
    return model, optimizer, scheduler


def train(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with profiling.recording(parsed_arguments()):
        return original(*args, **kwargs)


def train_step(
    original: Callable[..., Any],
    forward_step_func: Callable[..., Any],
    data_iterator: Any,
    model: list[torch.nn.Module],
    *args: Any,
    **kwargs: Any,
) -> Any:
    expert_overlap.fit_to_script(forward_step_func, model)
    result = original(forward_step_func, data_iterator, model, *args, **kwargs)
    profiling.step()
    return result


def samples_seen(
    original: Callable[..., int], losses_reduced: Any, args: Any, pg_collection: Any
) -> int:
    """With one stage and no count from the loss, what Megatron reads back is its own constant."""
    if pg_collection.pp.size() > 1 or any("_samples_seen" in each for each in losses_reduced):
        return original(losses_reduced, args, pg_collection)
    on_the_host = ModuleOverlay(torch, tensor=lambda data, dtype, device: torch.tensor(data))
    with overriding(original.__globals__, {"torch": on_the_host}):
        return original(losses_reduced, args, pg_collection)


def evaluate_and_print_results(
    original: Callable[..., Any], prefix: str, *args: Any, **kwargs: Any
) -> Any:
    with full_validation.evaluating(parsed_arguments(), is_test=prefix.endswith("test set")):
        return original(prefix, *args, **kwargs)


def patch_training_loop(patcher: Patcher) -> None:
    module = "megatron.training.training"
    patcher.wrap(
        f"{module}.pretrain",
        pretrain,
        why="--enable-high-availability saves the last step of a fault and repairs memory errors, "
        "and --enable-mg2hf-convert exports the result",
    )
    patcher.wrap(
        f"{module}.get_model",
        get_model,
        why="FSDP builds its model off the device, and loads unsharded weights before sharding",
    )
    patcher.wrap(
        f"{module}.setup_model_and_optimizer",
        setup_model_and_optimizer,
        why="Load LoRA's base, or weights in another format than the run saves",
    )
    patcher.wrap(
        f"{module}.evaluate_and_print_results",
        evaluate_and_print_results,
        why="--full-validation fails unless there are several validation sets",
    )
    patcher.wrap(
        f"{module}.build_train_valid_test_data_loaders",
        full_validation.build_data_loaders,
        why="--full-validation runs out of a single validation set",
        releases=Releases(since="0.14", before="0.18"),
    )
    patcher.rebind(
        f"{module}.torch",
        TORCH_WITHOUT_BLOCKING,
        why="The loop's small copies to the device are host syncs",
    )
    patcher.wrap(
        f"{module}._get_samples_seen_in_iteration",
        samples_seen,
        why="No trip to the device for a constant",
        releases=Releases(since="0.20"),
    )
    patcher.wrap(f"{module}.train", train, why="--profile runs the backend's own profiler")
    patcher.wrap(
        f"{module}.train_step",
        train_step,
        why="The profiler counts the steps, and not every script can run the combined schedule",
    )
    patcher.wrap(
        f"{module}.print_rank_last",
        functools.partial(throughput.print_rank_last, patcher.backend),
        why="--log-throughput also logs the MFU",
    )
