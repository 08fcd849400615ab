"""Make a micro-batch of samples: pad instruction data, and check the token ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.data.chat import IGNORED
from megatron_npu.errors import DataError

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class InstructionCollator:
    """A script's own samples, which have `input_ids`, are padded as Transformers pads them.

    Ours, which have `tokens`, also become the batch that Megatron's GPT scripts expect.
    """

    pad_token: int
    multiple: int
    longest: int
    on_the_left: bool

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> Batch:
        is_ours = "tokens" in samples[0]
        lengths = [len(sample["tokens" if is_ours else "input_ids"]) for sample in samples]
        length = -(-max(lengths) // self.multiple) * self.multiple
        if is_ours:
            return self._for_megatron(samples, lengths, min(length, self.longest))
        fillers = {"input_ids": self.pad_token, "labels": IGNORED}
        ones = {"attention_mask": self._padded([[1] * n for n in lengths], length, 0)}
        return ones | {
            key: self._padded([sample[key] for sample in samples], length, fillers.get(key, 0))
            for key in samples[0]
        }

    def _for_megatron(self, samples: Sequence[Any], lengths: list[int], length: int) -> Batch:
        labels = self._padded([sample["labels"] for sample in samples], length, IGNORED)
        batch = {
            "tokens": self._padded([s["tokens"] for s in samples], length, self.pad_token),
            "labels": labels.clamp(min=0),
            "loss_mask": (labels != IGNORED).float(),
            "position_ids": self._padded([torch.arange(n) for n in lengths], length, 0),
        }
        if self.on_the_left:  # padding sees itself, so that no query is without a key
            keys, first = torch.arange(length), length - torch.tensor(lengths).view(-1, 1, 1, 1)
            queries = keys[:, None]
            batch["attention_mask"] = (keys > queries) | ((keys < first) & (keys != queries))
        return batch

    def _padded(self, rows: Sequence[Any], length: int, filler: int) -> Tensor:
        def padded(row: Tensor) -> Tensor:
            if row.dim() == 0:  # a number that describes the sample
                return row
            missing = length - len(row)
            return F.pad(row, (missing, 0) if self.on_the_left else (0, missing), value=filler)

        return torch.stack([padded(torch.as_tensor(row)) for row in rows])


def within_vocabulary(size: int, collate: Callable[[Any], Any], samples: Any) -> Any:
    """On the host, since a device reports an index out of range late and obscurely, or never."""
    batch = collate(samples)
    for key in ("tokens", "input_ids", "labels") if isinstance(batch, Mapping) else ():
        if key in batch and (largest := int(batch[key].max())) >= size:
            raise DataError(
                f"The data holds token id {largest}, but the model's vocabulary has {size} tokens. "
                "Train with the tokenizer that preprocessed the data."
            )
    return batch
