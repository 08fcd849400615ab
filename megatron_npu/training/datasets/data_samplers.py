"""Megatron's data loaders, with a generator of their own and our collation."""

import functools
import importlib
import math
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.megatron_dataset import MegatronDataset
from torch.utils.data import DataLoader

from megatron_npu import compat
from megatron_npu.data import provenance
from megatron_npu.data.collation import InstructionCollator, within_vocabulary
from megatron_npu.data.instruction_dataset import gap_after_each
from megatron_npu.features import micro_batch
from megatron_npu.patching import Patcher
from megatron_npu.settings import options
from megatron_npu.settings.resolve import pads_on_the_left


def build_pretraining_data_loader(
    original: Callable[..., Any], dataset: Any, *rest: Any, **kwargs: Any
) -> Any:
    loader = original(dataset, *rest, **kwargs)
    if not isinstance(loader, DataLoader):
        return loader
    args = options.parsed_arguments()
    # A loader draws a seed as it starts, after a resumed run has restored the default generator,
    # which on the cpu backend is dropout's too.
    if loader.generator is None:
        loader.generator = torch.Generator().manual_seed(args.seed)
    if loader is dataset:  # the script's own
        return loader
    is_instruction = options.value(args, "is_instruction_dataset")
    if is_instruction:
        loader.collate_fn = _instruction_collator(args)
    is_text = is_instruction or isinstance(dataset, MegatronDataset | BlendedDataset)
    if is_text and (
        size := options.value(args, "valid_vocab_size") or compat.padded_vocab_size(args)
    ):
        tokens = _tokenizer_size(args)
        loader.collate_fn = functools.partial(within_vocabulary, size, tokens, loader.collate_fn)
    return loader


def _tokenizer_size(args: Namespace) -> int | None:
    """The larger vocabulary of the run's tokenizer, and of the one that preprocessed its data."""
    sizes = [token + 1 for token in provenance.read_argument(vars(args)).added_tokens.values()]
    if options.value(args, "tokenizer_name_or_path"):
        sizes.append(importlib.import_module("megatron.training").get_tokenizer().vocab_size)
    return max(sizes, default=None)


def _instruction_collator(args: Namespace) -> InstructionCollator:
    multiple = args.seq_length
    if options.value(args, "variable_seq_lengths"):
        shares = 2 * args.context_parallel_size * args.tensor_model_parallel_size
        multiple = math.lcm(options.value(args, "pad_to_multiple_of"), shares)
    tokenizer = importlib.import_module("megatron.training").get_tokenizer()
    pad_token = getattr(getattr(tokenizer, "tokenizer", None), "pad_token_id", None)
    pad_token = tokenizer.eod if pad_token is None else pad_token
    return InstructionCollator(
        pad_token,
        multiple,
        args.seq_length,
        on_the_left=pads_on_the_left(args),
        marks_padding=micro_batch.is_read_by_all_ranks(),
        gap=gap_after_each(args),
    )


def patch_data_loaders(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.training.training.build_pretraining_data_loader",
        build_pretraining_data_loader,
        why="Pad instruction data, check the token ids, and leave a resumed run's generator alone",
    )
