"""Keep the documents of a sample apart in attention, by their lengths and with no dense mask.

The documents are the conversations of `--pack`, or end in the tokens at which
`--reset-attention-mask` cuts. A batch keeps its shape and its split among the ranks, so any script
can run it. The lengths reach attention in the place of the mask.
"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from megatron_npu.checkpoints.weights import innermost
from megatron_npu.errors import UnsupportedError
from megatron_npu.settings.options import get, parsed_arguments

if TYPE_CHECKING:
    from megatron.core.datasets.gpt_dataset import GPTDatasetConfig

# Whether the run's model reads lengths, and the token at which its documents end if they do.
_model_takes_lengths = False
_eod: int | None = None


def examine(chunks: Sequence[nn.Module], args: Namespace) -> None:
    """Note whether a model takes lengths. One that has its own attention needs the dense mask."""
    global _model_takes_lengths, _eod
    _model_takes_lengths, _eod = all(_takes_lengths(innermost(each)) for each in chunks), None
    if is_packed(args) and not _model_takes_lengths:
        raise UnsupportedError(
            "--pack needs Megatron's GPTModel with its own attention, or else the conversations "
            "would see each other. Leave it out."
        )


def _takes_lengths(model: nn.Module) -> bool:
    from megatron.core.models.gpt import GPTModel  # which imports much that is not patched yet

    attentions = (getattr(module, "core_attention", None) for module in model.modules())
    is_gpt = type(model).forward is GPTModel.forward
    # Sparse attention, which has an indexer, reads the lengths too.
    readers = (hasattr(x, "by_document") or hasattr(x, "indexer") for x in attentions if x)
    return is_gpt and all(readers)


def is_packed(args: object) -> bool:
    """Whether the run packs conversations."""
    return bool(get(args, "pack") and get(args, "is_instruction_dataset"))


def replace_the_dense_mask(config: GPTDatasetConfig) -> None:
    """Stop a GPT dataset, and the script, from building the mask of `--reset-attention-mask`."""
    global _eod
    args = parsed_arguments()
    # With that flag the dataset may turn the ends of documents into token 0.
    keeps_the_ends = not get(args, "allow_ambiguous_pad_tokens")
    is_the_runs = get(args, "reset_attention_mask") and config.reset_attention_mask
    if _model_takes_lengths and is_the_runs and keeps_the_ends:
        config.create_attention_mask = args.create_attention_mask_in_dataloader = False
        _eod = config.tokenizer.eod
    elif is_the_runs and get(args, "fix_sub_seq_length") and not is_packed(args):
        raise UnsupportedError(
            "--fix-sub-seq-length needs Megatron's GPTModel with its own attention. Leave it out."
        )


def are_in_use() -> bool:
    """Whether each micro-batch of this run has lengths."""
    args = parsed_arguments()
    return is_packed(args) or (_eod is not None and bool(get(args, "reset_attention_mask")))


def lengths_in(batch: Mapping[str, Tensor]) -> Tensor | None:
    """Return the lengths of a batch's documents, sample after sample, on the host."""
    if not are_in_use():
        return None
    args = parsed_arguments()
    if _eod is None or is_packed(args):
        is_first = batch["position_ids"] == 0
    elif (period := get(args, "fix_sub_seq_length")) and period <= args.seq_length:
        is_first = (torch.arange(batch["tokens"].shape[1]) % period == 0).expand_as(batch["tokens"])
    else:
        is_first = (batch["tokens"] == _eod).roll(1, dims=1)
        is_first[:, 0] = True
    starts = is_first.flatten().nonzero().flatten()
    return starts.diff(append=starts.new_tensor([is_first.numel()])).to(torch.int32)
