"""What shaped a dataset's tokens, on its way from `preprocess` through a checkpoint to an export.

`preprocess` writes it beside the dataset. Training reads it into an argument, which checkpoints
save. An export and `generate` give it to the tokenizer, and stop where the data's texts did.
"""

import dataclasses
import hashlib
import json
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_npu.errors import DataError
from megatron_npu.log import notice
from megatron_npu.settings.mindspeed.corpus import BLENDS, is_weight
from megatron_npu.settings.options import get

ARGUMENT, _VERSION = "data_provenance", 1
_LARGEST = 2**24  # bytes


@dataclass(frozen=True)
class Provenance:
    vocabulary: str = ""  # a hash of the tokenizer's, without its added tokens
    added_tokens: dict[str, int] = field(default_factory=dict)
    tokenizer_kwargs: list[str] = field(default_factory=list)  # keys and values in turn
    chat_template: Any = None  # as Transformers has it
    stop_token_ids: list[int] = field(default_factory=list)  # which end an answer or a document

    def to_json(self) -> str:
        return json.dumps({"version": _VERSION, **dataclasses.asdict(self)}, indent=2)

    def then(self, later: "Provenance") -> "Provenance":
        """Combine this with what a model was trained on afterwards."""
        return Provenance(
            later.vocabulary or self.vocabulary,
            self.added_tokens | later.added_tokens,
            later.tokenizer_kwargs or self.tokenizer_kwargs,
            later.chat_template or self.chat_template,
            list(dict.fromkeys(self.stop_token_ids + later.stop_token_ids)),
        )

    def apply_to(self, tokenizer: Any) -> None:
        """Give a tokenizer the data's chat template, and the added tokens that it lacks."""
        if self.vocabulary != vocabulary_hash(tokenizer):
            return  # training has warned of that
        if self.chat_template:
            tokenizer.chat_template = self.chat_template
        for text, token in sorted(self.added_tokens.items(), key=lambda pair: pair[1]):
            if token == len(tokenizer):
                tokenizer.add_tokens([text], special_tokens=token in self.stop_token_ids)


def vocabulary_hash(tokenizer: Any) -> str:
    added = tokenizer.get_added_vocab()
    tokens = sorted(pair for pair in tokenizer.get_vocab().items() if pair[0] not in added)
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:16]


def path_of(data_path: str) -> Path:
    """Return the file that lies beside the dataset of a --data-path."""
    return Path(f"{data_path}.provenance.json")


def read_argument(args: Mapping[str, Any]) -> Provenance:
    """Return what a run's arguments, or a checkpoint's, know of the data."""
    return _parsed(args.get(ARGUMENT) or "{}", "the checkpoint")


def of_run(args: Namespace, saved: Mapping[str, Any]) -> str | None:
    """Return the argument for a run: what its checkpoint knows, and then what its data says."""
    words = [word for word in _training_blend(args) if not is_weight(word)]
    found = [_read(path) for path in map(path_of, words) if path.is_file()]
    if len({json.dumps(each.chat_template) for each in found if each.chat_template}) > 1:
        notice("The datasets were made with different chat templates. An export gets the last one.")
    whole = read_argument(saved)
    for each in found:
        whole = whole.then(each)
    return None if whole == Provenance() else whole.to_json()


def _training_blend(args: Namespace) -> list[str]:
    """Return the weights and prefixes of the training data, from the flags or from their file."""
    if path := get(args, "data_args_path"):
        return Path(path).read_text().split()
    if path := get(args, "per_split_data_args_path"):
        blend = json.loads(Path(path).read_text())["train"]
        return blend.split() if isinstance(blend, str) else list(map(str, blend or ()))
    return [word for name in BLENDS[:2] for word in get(args, name) or ()]


def warn_of_another_vocabulary(args: Mapping[str, Any], tokenizer: Any) -> None:
    expected = read_argument(args).vocabulary
    if expected and expected != vocabulary_hash(tokenizer):
        notice(
            f"The data was preprocessed with another vocabulary than that of "
            f"{args['tokenizer_name_or_path']}. Preprocess it again with this tokenizer."
        )


def _read(path: Path) -> Provenance:
    if path.stat().st_size > _LARGEST:
        raise DataError(f"{path} is over 16 MiB. Preprocess the data again, or delete that file.")
    return _parsed(path.read_bytes(), str(path))


def _parsed(text: str | bytes, source: str) -> Provenance:
    try:
        fields = dict(json.loads(text))
        if fields.pop("version", _VERSION) <= _VERSION:
            return Provenance().then(Provenance(**fields))  # which fails on a field's wrong type
    except (ValueError, TypeError, RecursionError) as error:
        raise DataError(f"{source} is damaged: {error}. Preprocess the data again.") from None
    raise DataError(f"A newer megatron_npu wrote {source}. Upgrade.")
