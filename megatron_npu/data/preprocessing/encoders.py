"""Turn a record into token ids: for each output, the sequences of one document.

An encoder works in two steps. `select` checks a record and takes its text, in the process that
reads. `encode` tokenizes that, in a worker.
"""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy
from numpy.typing import DTypeLike

from megatron_npu.data.chat import (
    IS_UNTRAINED,
    Message,
    closing_tokens,
    encode_chat,
    parts_left_out,
    prefix_of,
)
from megatron_npu.data.preprocessing.records import is_valid_unicode
from megatron_npu.data.preprocessing.unread import Unread
from megatron_npu.errors import DataError
from megatron_npu.settings.options.sections import shown

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Document = list[list[int]]
_ROLES = ("system", "user", "assistant")
_MARKS = ("loss", "train", "weight")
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

    def select(self, record: dict[str, Any], unread: Unread) -> list[list[str]]:
        """Return the sentences under each key. A field holds one text, or a list of sentences."""
        unread.note_others(record, self.keys)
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

    def stop_tokens(self) -> list[int]:
        """Return the tokens with which a document ends."""
        return [] if self.eod is None else [self.eod]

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

    def select(self, record: dict[str, Any], unread: Unread) -> list[Message]:
        """Return the record's conversation as messages with a role and a content."""
        if record.get("tools") not in (None, "", "[]", []):
            raise DataError("tools are not supported. Describe them in the system message")
        key = "messages" if record.get("messages") else "conversations"
        turns, read = record.get(key), [key]
        if turns is None:
            turns, read = _alpaca(record), ["instruction", "input", "output", "history"]
        if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
            raise DataError("its messages are not a list of objects with a role and a content")
        unread.note_others(record, [*read, "system", "tools"])
        if system := _optional_text(record, "system"):
            turns = [{"role": "system", "content": system}, *turns]
        messages = [_message(turn, unread) for turn in turns]
        for message in messages:
            for part in self._left_out.intersection([message["role"], *message]):
                unread.note(f"{part!r}, which the chat template does not write")
        return messages

    @functools.cached_property
    def _left_out(self) -> set[str]:
        return parts_left_out(self.tokenizer)

    def stop_tokens(self) -> list[int]:
        """Return the tokens at which an answer ends."""
        probe = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
        closing = []
        with contextlib.suppress(DataError):  # the template may demand more
            closing = closing_tokens(self.tokenizer, encode_chat(self.tokenizer, probe)[1])
        return closing[:1] + ([] if self.eod is None else [self.eod])

    def encode(self, messages: list[Message]) -> list[Document]:
        """Return two documents of one sequence each: the tokens, and their labels."""
        ending = [] if self.eod is None else [self.eod]
        return [[ids + ending] for ids in encode_chat(self.tokenizer, messages)]


def _alpaca(record: dict[str, Any]) -> list[Message]:
    remedy = "A conversation has messages, or an instruction and an output"
    instruction, output = (_text(k, _field(record, k, remedy)) for k in ("instruction", "output"))
    prompt = "\n".join(filter(None, [instruction, _optional_text(record, "input")]))
    history = [] if record.get("history") in (None, "") else record["history"]
    if not (
        isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history)
    ):
        raise DataError("its history is not a list of [question, answer] pairs")
    return [
        {"role": role, "content": content}
        for pair in (*history, (prompt, output))
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _message(turn: Message, unread: Unread) -> Message:
    read = ["role", "content"]
    if "from" in turn:  # ShareGPT's names
        unread.note_others({key: turn.get(key) for key in read}, (), " of a message")
        speaker = _text("from", turn["from"])
        turn = turn | {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": turn.get("value")}
        read += ["from", "value"]
    if turn.get("tool_calls"):
        raise DataError("a message's tool_calls are not supported. Leave them out")
    keys = ["role", "content"]
    if turn.get("reasoning_content"):
        keys.append("reasoning_content")
    remedy = "Each message needs a role and a content"
    message: Message = {key: _text(key, _field(turn, key, remedy)) for key in keys}
    if message["role"] not in _ROLES:  # a template may skip it in silence
        raise DataError(f"the role {message['role']!r} is not one of {', '.join(_ROLES)}")
    marks = {key: _mark(key, turn[key]) for key in _MARKS if turn.get(key) is not None}
    if message["role"] != "assistant":  # which is never trained on, whatever its marks say
        marks = {key: is_trained for key, is_trained in marks.items() if not is_trained}
    elif not all(marks.values()):
        message[IS_UNTRAINED] = True
    unread.note_others(turn, [*read, *keys, *marks], " of a message")
    return message


def _mark(key: str, value: Any) -> bool:
    """Read a mark that says whether a message is trained on."""
    if value not in (0, 1):  # which False and True equal
        raise DataError(
            f"a message's {key} is {shown(value)}. Only true, false, 1 and 0 are supported"
        )
    return bool(value)


def _optional_text(record: dict[str, Any], key: str) -> str:
    return "" if record.get(key) in (None, [], {}) else _text(key, record[key])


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
