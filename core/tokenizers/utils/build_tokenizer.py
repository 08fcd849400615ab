"""Megatron's `build_tokenizer` also builds `--tokenizer-type PretrainedFromHF`."""

import functools
from collections.abc import Callable
from typing import Any

from megatron_npu import compat
from megatron_npu.data import megatron_tokenizer
from megatron_npu.patching import Patcher


def build_tokenizer(original: Callable[..., Any], args: Any, **kwargs: Any) -> Any:
    return megatron_tokenizer.build(functools.partial(original, args, **kwargs), args)


def patch_tokenizer(patcher: Patcher) -> None:
    for module, releases in compat.TOKENIZER_BUILDERS.items():
        patcher.wrap(
            f"{module}.build_tokenizer",
            build_tokenizer,
            why="--tokenizer-type PretrainedFromHF and its flags",
            releases=releases,
        )
