"""What to preprocess, and how."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class PreprocessingSettings:
    """The flags of `megatron-npu preprocess`.

    The tokenizer's fields have the names that they have in training, so that `load_tokenizer`
    reads both alike.
    """

    inputs: Sequence[Path]
    output_prefix: str
    tokenizer_name_or_path: str
    tokenizer_kwargs: list[str] | None = None  # keys and values in turn
    tokenizer_not_use_fast: bool = False
    trust_remote_code: bool = False
    json_keys: Sequence[str] | None = None  # for text only; None means the key "text"
    append_eod: bool = False
    is_instruction_dataset: bool = False
    chat_template: Path | None = None  # for conversations only
    workers: int = 1
