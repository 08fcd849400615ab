"""What to preprocess, and how."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class EncodingSettings:
    """The flags that say how files become tokens, for `preprocess` and `evaluate`."""

    inputs: Sequence[Path]
    json_keys: Sequence[str] | None = None  # for text only; None means the key "text"
    append_eod: bool = False
    skip_bad_records: bool = False
    is_instruction_dataset: bool = False
    # These are for conversations only.
    chat_template: str | None = None
    map_keys: Mapping[str, Any] | None = None
    enable_thinking: bool | None = None


@dataclass(frozen=True, kw_only=True)
class PreprocessingSettings(EncodingSettings):
    """The flags of `megatron-npu preprocess`.

    The tokenizer's fields have the names that they have in training, so that `load_tokenizer`
    reads both alike.
    """

    output_prefix: str
    tokenizer_name_or_path: str
    tokenizer_kwargs: list[str] | None = None  # keys and values in turn
    tokenizer_not_use_fast: bool = False
    trust_remote_code: bool = False
    workers: int = 1
