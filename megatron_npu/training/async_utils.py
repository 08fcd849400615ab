"""The end of an asynchronous save, which is where its errors arrive."""

from collections.abc import Callable
from typing import Any

from megatron_npu.checkpoints.failures import explaining_a_full_disk
from megatron_npu.patching import Patcher
from megatron_npu.settings.options import get, parsed_arguments


def maybe_finalize_async_save(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with explaining_a_full_disk(get(parsed_arguments(), "save") or "."):
        return original(*args, **kwargs)


def patch_async_saving(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.training.async_utils.maybe_finalize_async_save",
        maybe_finalize_async_save,
        why="PyTorch reports a full disk as an unexpected position",
    )
