"""Turn a record into token ids: for each output, the sequences of one document.

An encoder works in two steps. `select` checks a record and takes its text, in the process that
reads. `encode` tokenizes that, in a worker.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy
from numpy.typing import DTypeLike

from megatron_npu.data import reasoning
from megatron_npu.data.chat import Conversation, closing_tokens, encode_chat, prefix_of
from megatron_npu.data.chat_template import ANOTHER, ChatTemplate
from megatron_npu.data.preprocessing import fields, records
from megatron_npu.data.preprocessing.conversations import ConversationReader
from megatron_npu.data.preprocessing.settings import EncodingSettings
from megatron_npu.data.preprocessing.unread import Unread
from megatron_npu.errors import DataError, OptionError
from megatron_npu.settings.options.option import flag_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Document = list[list[int]]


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
        values = {
            key: fields.field(record, key, "Name the right one with --json-keys")
            for key in self.keys
        }
        return [
            [fields.text(key, part) for part in (value if isinstance(value, list) else [value])]
            for key, value in values.items()
        ]

    def encode(self, selected: list[list[str]]) -> list[Document]:
        """Return a document for each key, without its empty sentences, and ending in `eod`."""
        documents = []
        for texts in selected:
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


class ChatEncoder:
    """Encodes conversations, into tokens and labels."""

    def __init__(self, template: ChatTemplate, eod: int | None, reader: ConversationReader) -> None:
        self.tokenizer, self.keys = template.tokenizer, reader.keys
        self._template, self._eod, self._reader = template, eod, reader

    def outputs(self, prefix: str) -> dict[str, DTypeLike]:
        """Return the path prefix and the dtype of the tokens, and of the labels."""
        return {prefix_of(prefix, field): numpy.int32 for field in ("input_ids", "labels")}

    def select(self, record: dict[str, Any], unread: Unread) -> Conversation:
        """Return the record's conversation, if the template writes all that matters of it."""
        messages, tools = self._reader.read(record, unread)
        parts = {message["role"] for message in messages} | ({"tools"} if tools else set())
        if any(message["content"] and message.get("tool_calls") for message in messages):
            parts.add("content beside tool_calls")
        if any(message["role"] == "system" for message in messages[1:]):
            parts.add("a later system message")
        for part in sorted(parts & self._template.left_out):
            if part in ("user", "tool"):
                raise DataError(f"the chat template does not write a {part}'s messages. {ANOTHER}")
            if part == "tools":
                raise DataError(
                    f"the chat template does not write tools. {ANOTHER}, or leave that key out and "
                    "describe them in the system message"
                )
            unread.note(f"{part!r}, which the chat template does not write")
        if self._template.enable_thinking is False:
            for i, message in enumerate(messages):
                if message["role"] == "assistant" and (thought := reasoning.split(message)).text:
                    unread.note("the reasoning, since --enable-thinking is false")
                    messages[i] = thought.rest
        return Conversation(messages, tools)

    def stop_tokens(self) -> list[int]:
        """Return the tokens at which an answer ends."""
        probe = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
        closing = []
        with contextlib.suppress(DataError):  # the template may demand more
            labels = encode_chat(self._template, Conversation(probe), self._eod)[0].labels
            closing = closing_tokens(self.tokenizer, labels)
        return list(dict.fromkeys(closing[:1] + ([] if self._eod is None else [self._eod])))

    def encode(self, conversation: Conversation) -> list[Document]:
        """Return two documents: the tokens of each sequence, and their labels."""
        sequences = encode_chat(self._template, conversation, self._eod)
        return [[each.ids for each in sequences], [each.labels for each in sequences]]


def check(settings: EncodingSettings) -> None:
    """Refuse a bad file, or a flag for the other kind of data, before anything slow is loaded."""
    for path in settings.inputs:
        records.reader_of(path)
    if settings.is_instruction_dataset and settings.json_keys:
        raise OptionError(
            "--json-keys does not apply with --is-instruction-dataset. Use --map-keys."
        )
    for name in ("chat_template", "map_keys", "enable_thinking"):
        if getattr(settings, name) is not None and not settings.is_instruction_dataset:
            raise OptionError(f"{flag_of(name)} does not apply without --is-instruction-dataset.")


def encoder_for(settings: EncodingSettings, tokenizer: Any) -> TextEncoder | ChatEncoder:
    """Return the encoder that the settings ask for. The tokenizer gets their chat template."""
    eod = tokenizer.eos_token_id if settings.append_eod else None
    if settings.append_eod and eod is None:
        raise OptionError(
            "--append-eod needs an EOS. Name one: --tokenizer-kwargs eos_token TOKEN."
        )
    if not settings.is_instruction_dataset:
        unique_keys = list(dict.fromkeys(settings.json_keys or ["text"]))
        return TextEncoder(tokenizer, eod, unique_keys)
    if settings.chat_template:
        try:
            tokenizer.chat_template = Path(settings.chat_template).read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise OptionError(f"Cannot read --chat-template as UTF-8 text: {error}") from None
    if not tokenizer.chat_template:
        raise OptionError("This tokenizer has no chat template. Give one with --chat-template.")
    if not tokenizer.is_fast:
        raise OptionError("Finding the answers needs a fast tokenizer, which gives offsets.")
    template = ChatTemplate(tokenizer, settings.enable_thinking)
    return ChatEncoder(template, eod, ConversationReader(settings.map_keys))
