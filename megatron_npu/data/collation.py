"""Make a micro-batch of samples: pad instruction data, and check the token ids."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.data.chat import IGNORED
from megatron_npu.errors import DataError

# The key of the mask [batch, positions] that is True where a batch holds no token.
IS_PADDING = "is_padding"
# The key under which a packed sample lists its conversations.
PACKED = "packed_conversations"

Batch = dict[str, Tensor]
Sample = Mapping[str, Any]


@dataclass(frozen=True)
class InstructionCollator:
    """Pads the samples of a micro-batch to the longest, rounded up to a `multiple`.

    Samples of our instruction dataset, which have `tokens`, become the batch that Megatron's GPT
    scripts expect, at most `longest` tokens long. A script's own samples, which have `input_ids`,
    are padded as Transformers pads them.
    """

    pad_token: int
    multiple: int
    longest: int
    on_the_left: bool
    marks_padding: bool = False
    gap: int = 0  # the padding after each conversation of a packed sample

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        if PACKED in samples[0]:
            return self._packed([sample[PACKED] for sample in samples])
        is_ours = "tokens" in samples[0]
        lengths = [len(sample["tokens" if is_ours else "input_ids"]) for sample in samples]
        length = math.ceil(max(lengths) / self.multiple) * self.multiple
        if is_ours:
            return self._for_megatron(samples, lengths, min(length, self.longest))
        return self._as_transformers(samples, lengths, length)

    def _packed(self, rows: Sequence[Sequence[Sample]]) -> Batch:
        """Each conversation starts at position 0, and so does the padding that ends a row."""
        longest = max(sum(len(each["tokens"]) + self.gap for each in row) for row in rows)
        length = min(math.ceil(longest / self.multiple) * self.multiple, self.longest)
        nothing = torch.empty(0, dtype=torch.long)
        filler, joined = {"tokens": nothing, "labels": nothing}, []
        for row in rows:
            parts = [self._one(each, len(each["tokens"]) + self.gap) for each in row]
            parts.append(self._one(filler, length))
            joined.append(
                {k: torch.cat([part[k] for part in parts], 1)[:, :length] for k in parts[0]}
            )
        return {key: torch.cat([row[key] for row in joined]) for key in joined[0]}

    def _one(self, sample: Sample, length: int) -> Batch:
        batch = self._for_megatron([sample], [len(sample["tokens"])], length)
        return batch | {"position_ids": torch.arange(length)[None]}

    def _as_transformers(self, samples: Sequence[Sample], lengths: list[int], length: int) -> Batch:
        fillers = {"input_ids": self.pad_token, "labels": IGNORED}
        batch = {"attention_mask": self._padded([[1] * n for n in lengths], length, 0)}
        for key in samples[0]:
            rows = [sample[key] for sample in samples]
            batch[key] = self._padded(rows, length, fillers.get(key, 0))
        return batch

    def _for_megatron(self, samples: Sequence[Sample], lengths: list[int], length: int) -> Batch:
        labels = self._padded([sample["labels"] for sample in samples], length, IGNORED)
        batch = {
            "tokens": self._padded([s["tokens"] for s in samples], length, self.pad_token),
            "labels": labels.clamp(min=0),
            "loss_mask": (labels != IGNORED).float(),
            "position_ids": self._padded([torch.arange(n) for n in lengths], length, 0),
        }
        if self.marks_padding:
            batch[IS_PADDING] = self._padded([torch.zeros(n) for n in lengths], length, 1).bool()
        if self.on_the_left:  # on the right, the causal mask hides the padding
            batch["attention_mask"] = _mask_for_left_padding(lengths, length)
        return batch

    def _padded(self, rows: Sequence[Any], length: int, filler: int) -> Tensor:
        def padded(row: Tensor) -> Tensor:
            if row.dim() == 0:  # a number that describes the sample
                return row
            missing = length - len(row)
            return F.pad(row, (missing, 0) if self.on_the_left else (0, missing), value=filler)

        return torch.stack([padded(torch.as_tensor(row)) for row in rows])


def _mask_for_left_padding(lengths: list[int], length: int) -> Tensor:
    """Return a causal mask [batch, 1, query, key] that is True where attention is forbidden.

    A padding token attends to itself, because the softmax of a query without keys is undefined.
    """
    keys = torch.arange(length)
    queries = keys[:, None]
    is_padding = keys < length - torch.tensor(lengths).view(-1, 1, 1, 1)
    return (keys > queries) | (is_padding & (keys != queries))


def within_vocabulary(
    size: int, tokenizer_size: int | None, collate: Callable[[Any], Any], samples: Sequence[Any]
) -> Any:
    """Collate samples, and refuse a token id that the model's embedding lacks.

    The check runs on the host, since a device reports an index out of range late, or never.
    """
    batch = collate(samples)
    if not isinstance(batch, Mapping):
        return batch
    for key in ("tokens", "input_ids", "labels"):
        if key in batch and (largest := int(batch[key].max())) >= size:
            remedy = "Train with the tokenizer that preprocessed the data."
            if tokenizer_size and largest < tokenizer_size:
                remedy = how_to_add_tokens(tokenizer_size)
            raise DataError(
                f"The data holds token id {largest}, but the model's vocabulary has {size} tokens. "
                + remedy
            )
    return batch


def how_to_add_tokens(tokenizer_size: int) -> str:
    """The remedy for a tokenizer that has outgrown its model."""
    return (
        f"The tokenizer has {tokenizer_size} tokens, so some were added to it after the model was "
        f"made. To give the model rows for them, pass --valid-vocab-size {tokenizer_size} and no "
        "smaller --padded-vocab-size, with --finetune if the checkpoint was trained here."
    )
