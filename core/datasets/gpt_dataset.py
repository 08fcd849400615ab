"""A tokenizer that pads with its end of text must still train on that token."""

from collections.abc import Callable
from typing import Any

from megatron.core.datasets import gpt_dataset

from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases
from megatron_npu.settings import options


def dataset_init(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    is_ours = options.value(options.parsed_arguments(), "tokenizer_name_or_path")
    if is_ours and self._pad_token_id == self.config.tokenizer.eod:
        self._pad_token_id = gpt_dataset._PAD_TOKEN_ID


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.datasets.gpt_dataset.GPTDataset.__init__",
        dataset_init,
        why="Each end of document would be taken for padding, and replaced by token 0",
        releases=Releases(since="0.15", before="0.16"),
    )
