"""A model's loss on every record of held-out files, as `megatron-npu evaluate` computes it."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from megatron_npu.data.chat import IGNORED, Labelled
from megatron_npu.data.preprocessing import encoders, pipeline
from megatron_npu.data.preprocessing.settings import EncodingSettings
from megatron_npu.data.preprocessing.skipped import Skipped
from megatron_npu.data.preprocessing.unread import Unread
from megatron_npu.errors import DataError, OptionError
from megatron_npu.features.decoding.stages import through_stages
from megatron_npu.generation.generator import Generator
from megatron_npu.log import notice


class Loss(NamedTuple):
    """The mean cross entropy in nats, in which each learned token has the same weight."""

    loss: float
    tokens: int


def evaluate(
    generator: Generator, settings: EncodingSettings, batch_size: int, length: int | None
) -> Loss:
    """Return the loss on all records. Call it on all of the model's ranks."""
    model, total, tokens = generator.model, 0.0, 0
    length = length or model.max_sequence_length
    if model.position_embedding_type == "learned_absolute" and length > model.max_sequence_length:
        raise OptionError(
            f"The model has {model.max_sequence_length} positions. Lower --seq-length."
        )
    windows = _windows(_sequences(settings, generator.tokenizer), length)
    while batch := list(itertools.islice(windows, batch_size)):
        ids = pad_sequence([torch.tensor(each.ids) for each in batch], True, 0)
        labels = pad_sequence([torch.tensor(each.labels) for each in batch], True, IGNORED)
        if ids.max() >= (model.config.valid_vocab_size or model.vocab_size):
            raise DataError(f"The model lacks token {int(ids.max())}. Use its own tokenizer.")
        total += _sum_of_losses(model, ids[:, :-1], labels[:, 1:])
        tokens += int((labels[:, 1:] != IGNORED).sum())
    if not tokens:
        raise DataError("The input has no token to predict.")
    return Loss(total / tokens, tokens)


def _sequences(settings: EncodingSettings, tokenizer: Any) -> Iterator[Labelled]:
    encoder = encoders.encoder_for(settings, tokenizer)
    unread, skipped = Unread(), Skipped(settings.skip_bad_records)
    batches = pipeline.selected(settings.inputs, encoder, unread, skipped)
    for place, record in itertools.chain.from_iterable(batches):
        with skipped.at(place):
            documents = encoder.encode(record)
            if settings.is_instruction_dataset:
                yield from map(Labelled, *documents)
            else:
                texts = ([*itertools.chain(*sentences)] for sentences in documents)
                yield from (Labelled(ids, ids) for ids in texts)
    for report in filter(None, (skipped.report(), unread.report())):
        notice(report)


def _windows(sequences: Iterator[Labelled], length: int) -> Iterator[Labelled]:
    """Cut each sequence into pieces that predict `length` tokens, so that each counts once."""
    cut = 0
    for ids, labels in sequences:
        cut += len(ids) > length + 1
        for start in range(0, len(ids) - 1, length):
            yield Labelled(ids[start : start + length + 1], labels[start : start + length + 1])
    if cut:
        notice(f"{cut} sequences are longer than {length} tokens, and were evaluated in pieces.")


@torch.no_grad()
def _sum_of_losses(model: Any, tokens: torch.Tensor, labels: torch.Tensor) -> float:
    def forward() -> torch.Tensor:
        positions = torch.arange(tokens.shape[1]).repeat(len(tokens), 1)
        targets = labels.clamp(min=0).cuda()
        return model(tokens.contiguous().cuda(), positions.cuda(), None, labels=targets)

    losses = through_stages(model, tokens.shape, forward, result_shape=tokens.shape)
    return losses.double()[labels != IGNORED].sum().item()
