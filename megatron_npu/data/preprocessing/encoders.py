"""Turn a record into token ids: for each output, the sequences of one document.

An encoder works in two steps. `select` checks a record and takes its text, in the process that
reads. `encode` tokenizes that, in a worker.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy
from numpy.typing import DTypeLike

from megatron_npu.data.chat import Message, encode_chat, prefix_of
from megatron_npu.data.preprocessing.records import is_valid_unicode
from megatron_npu.errors import DataError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Document = list[list[int]]
_ROLES = ("system", "user", "assistant")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class TextEncoder:
    """Encodes plain text, into one output for each of `keys`."""

    tokenizer: "PreTrainedTokenizerBase"
    eod: int | None
    keys: Sequence[str]

    def outputs(self, prefix: str) -> dict[str, DTypeLike]:
        """Return each output's path prefix and dtype, as Megatron's own tool would choose them."""
        dtype = numpy.uint16 if len(self.tokenizer) < 65500 else numpy.int32
        return {f"{prefix}_{key}_document": dtype for key in self.keys}

    def select(self, record: dict[str, Any]) -> list[list[str]]:
        """Return the sentences under each key. A field holds one text, or a list of sentences."""
        fields = {
            key: _field(record, key, "Name the right one with --json-keys") for key in self.keys
        }
        return [
            [_text(key, part) for part in (value if isinstance(value, list) else [value])]
            for key, value in fields.items()
        ]

    def encode(self, fields: list[list[str]]) -> list[Document]:
        """Return a document for each key, without its empty sentences, and ending in `eod`."""
        documents = []
        for texts in fields:
            sentences = [ids for text in texts if (ids := self._tokenize(text))]
            if sentences and self.eod is not None:
                sentences[-1].append(self.eod)
            documents.append(sentences)
        return documents

    def _tokenize(self, text: str) -> list[int]:
        return self.tokenizer(
            text, return_attention_mask=False, return_token_type_ids=False, verbose=False
        ).input_ids


@dataclass(frozen=True)
class ChatEncoder:
    """Encodes conversations in OpenAI's, ShareGPT's or Alpaca's format, into tokens and labels."""

    tokenizer: "PreTrainedTokenizerBase"
    eod: int | None
    keys = (
        "messages",
        "conversations",
        "tools",
        "system",
        "history",
        "instruction",
        "input",
        "output",
    )

    def outputs(self, prefix: str) -> dict[str, DTypeLike]:
        """Return the path prefix and the dtype of the tokens, and of the labels."""
        return {prefix_of(prefix, field): numpy.int32 for field in ("input_ids", "labels")}

    def select(self, record: dict[str, Any]) -> list[Message]:
        """Return the record's conversation as messages with a role and a content."""
        if record.get("tools") not in (None, "", "[]", []):
            raise DataError("tools are not supported. Describe them in the system message")
        turns = record.get("messages") or record.get("conversations")
        if turns is None:
            turns = _alpaca(record)
        if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
            raise DataError("its messages are not a list of objects with a role and a content")
        system = [{"role": "system", "content": record["system"]}] if record.get("system") else []
        return [_message(turn) for turn in (*system, *turns)]

    def encode(self, messages: list[Message]) -> list[Document]:
        """Return two documents of one sequence each: the tokens, and their labels."""
        ending = [] if self.eod is None else [self.eod]
        return [[ids + ending] for ids in encode_chat(self.tokenizer, messages)]


def _alpaca(record: dict[str, Any]) -> list[Message]:
    remedy = "A conversation has messages, or an instruction and an output"
    instruction, output = (_text(k, _field(record, k, remedy)) for k in ("instruction", "output"))
    prompt = "\n".join(filter(None, [instruction, _text("input", record.get("input") or "")]))
    history = record.get("history") or []
    if not (
        isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history)
    ):
        raise DataError("its history is not a list of [question, answer] pairs")
    return [
        {"role": role, "content": content}
        for pair in (*history, (prompt, output))
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _message(turn: Message) -> Message:
    if "from" in turn:  # ShareGPT's names
        speaker = _text("from", turn["from"])
        turn = turn | {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": turn.get("value")}
    if turn.get("tool_calls") or turn.get("weight") not in (None, 1):
        raise DataError("a message's tool_calls and weight are not supported. Leave them out")
    keys = ["role", "content"]
    if turn.get("reasoning_content"):
        keys.append("reasoning_content")
    remedy = "Each message needs a role and a content"
    message = {key: _text(key, _field(turn, key, remedy)) for key in keys}
    if message["role"] not in _ROLES:  # a template may skip it in silence
        raise DataError(f"the role {message['role']!r} is not one of {', '.join(_ROLES)}")
    return message


def _field(record: dict[str, Any], key: str, remedy: str) -> Any:
    if key not in record:
        raise DataError(f"there is no key {key!r}, only {list(record)[:10]}. {remedy}")
    return record[key]


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        kind = "null" if value is None else f"of the type {type(value).__name__}"
        raise DataError(f"{key!r} is {kind}, and not text. Correct the record, or remove it")
    if not is_valid_unicode(value):
        raise DataError(f"{key!r} holds half of a surrogate pair. Remove that escape")
    return value
