"""Read the file of prompts that `megatron-npu generate` takes."""

from pathlib import Path
from typing import Any, NamedTuple

from megatron_npu.data.chat import Conversation
from megatron_npu.data.preprocessing import fields, records
from megatron_npu.data.preprocessing.conversations import ConversationReader
from megatron_npu.data.preprocessing.skipped import Skipped
from megatron_npu.data.preprocessing.unread import Unread
from megatron_npu.errors import DataError

ANSWER_KEY = "generated_text"
_CONVERSATIONS = ("messages", "conversations")


class Prompt(NamedTuple):
    """A record of the file, and the text or the conversation that it asks to continue."""

    record: dict[str, Any]
    content: str | Conversation


def read_prompts(path: Path) -> list[Prompt]:
    """Return all prompts of a file, in any format that `preprocess` reads."""
    records.reader_of(path)
    prompts = []
    with path.open("rb") as file:
        for record in records.read(file, path, ()):
            with Skipped(is_allowed=False).at(record.place):
                prompts.append(Prompt(record.fields(), _content(record.fields())))
    if not prompts:
        raise DataError(f"{path} holds no prompt.")
    return prompts


def _content(record: dict[str, Any]) -> str | Conversation:
    if ANSWER_KEY in record:
        raise DataError(f"it has the key {ANSWER_KEY!r}, under which the answer goes. Rename that")
    if any(record.get(key) for key in _CONVERSATIONS):
        conversation = ConversationReader().read(record, Unread())
        if conversation.messages[-1]["role"] == "assistant":
            raise DataError("it ends in an answer. Remove that message")
        return conversation
    key = "text" if "text" in record and "prompt" not in record else "prompt"
    if not (text := fields.text(key, fields.field(record, key, "Give a prompt, or messages"))):
        raise DataError("its prompt is empty")
    if record.get("system") or record.get("tools"):  # which only a chat template can write
        return _content(record | {"messages": [{"role": "user", "content": text}]})
    return text
