"""Show what a dataset holds: one sample with its learned tokens marked, and the lengths."""

import collections
import itertools
import re
from typing import Any

from megatron_npu.data.chat import IGNORED
from megatron_npu.data.preprocessing.indexed import Documents

_SHOWN = 400  # characters of each stretch of the sample
_STRETCHES = 8
_PERCENTILES = {"shortest": 0, "median": 50, "90%": 90, "99%": 99, "longest": 100}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which would steer a terminal


class Summary:
    """Of a dataset that is written in batches. Its memory does not grow with their number."""

    def __init__(self) -> None:
        self._lengths: collections.Counter[int] = collections.Counter()
        self._learned = 0
        self._sample: list[tuple[int, int]] = []

    def add(self, tokens: Documents, labels: Documents) -> None:
        """Count a batch. Plain text is its own labels."""
        self._lengths.update(tokens.lengths.tolist())
        self._learned += int((labels.tokens.astype("int64") != IGNORED).sum())
        if len(tokens.lengths) and not self._sample:
            first = (each.tokens[: tokens.lengths[0]].tolist() for each in (tokens, labels))
            self._sample = list(zip(*first, strict=True))

    def text(self, tokenizer: Any) -> str:
        """Return the summary, in several lines."""
        tokens = sum(length * count for length, count in self._lengths.items())
        lengths = ", ".join(f"{name} {self._percentile(x)}" for name, x in _PERCENTILES.items())
        return (
            f"The first sample, with its learned tokens in [[ ]]:\n\n{self._marked(tokenizer)}\n\n"
            f"Lengths of the {self._lengths.total()} sequences, in tokens: {lengths}. "
            f"{self._learned / tokens:.0%} of the tokens are learned."
        )

    def _percentile(self, percent: int) -> int:
        lengths = sorted(self._lengths)
        shorter = itertools.accumulate(self._lengths[length] for length in lengths)
        enough = self._lengths.total() * percent / 100
        return next(x for x, count in zip(lengths, shorter, strict=True) if count >= enough)

    def _marked(self, tokenizer: Any) -> str:
        stretches = []
        for is_learned, pairs in itertools.groupby(self._sample, lambda pair: pair[1] != IGNORED):
            text = tokenizer.decode([x for x, _ in pairs], clean_up_tokenization_spaces=False)
            if len(text) > _SHOWN:
                text = f"{text[: _SHOWN // 2]} ... {text[-_SHOWN // 2 :]}"
            stretches.append(f"[[{text}]]" if is_learned else text)
        shown = "".join(stretches[:_STRETCHES]) + " ..." * (len(stretches) > _STRETCHES)
        return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], shown)
