"""Read a record as a conversation, in OpenAI's, ShareGPT's or Alpaca's form or as a pair."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from megatron_npu.data import reasoning
from megatron_npu.data.chat import IS_UNTRAINED, Conversation
from megatron_npu.data.preprocessing import fields, tools
from megatron_npu.data.preprocessing.unread import Unread
from megatron_npu.data.reasoning import Message
from megatron_npu.errors import DataError
from megatron_npu.settings.options.sections import shown

# Each part of a record, and the keys that may hold it. `--map-keys` names another.
_KEYS = {
    "messages": ("messages", "conversations"),
    "prompt": ("instruction", "prompt"),
    "query": ("input",),
    "response": ("output", "completion"),
    "history": ("history",),
    "system": ("system",),
    "tools": ("tools", "functions"),
}
_CALL = "function_call"  # ShareGPT's speaker of a message that is a tool call
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"developer": "system", "human": "user", "gpt": "assistant"},
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    **dict.fromkeys((_CALL, "tool_call"), _CALL),
}
_ROLE_OF_TAG = {"observation_tag": "tool", "function_tag": _CALL}
_REASONING_KEYS = (reasoning.KEY, "reasoning", "thinking")
_MARKS = ("loss", "train", "weight")


class ConversationReader:
    """Reads records whose own names for the parts are in `map_keys`, as its option checks them."""

    def __init__(self, map_keys: Mapping[str, Any] | None = None) -> None:
        given = dict(map_keys or {})
        tags = dict(given.pop("tags", {}))
        self._named = given
        self._keys = {
            part: [given[part]] if part in given else [x for x in keys if x not in given.values()]
            for part, keys in _KEYS.items()
        }
        self._role_key, self._content_key = (tags.pop(f"{x}_tag", x) for x in ("role", "content"))
        self._roles = _ROLES | {
            name: _ROLE_OF_TAG.get(tag, tag.removesuffix("_tag")) for tag, name in tags.items()
        }

    @property
    def keys(self) -> list[str]:
        """All keys of a record that may be read."""
        return [key for keys in self._keys.values() for key in keys]

    def read(self, record: dict[str, Any], unread: Unread) -> Conversation:
        """Return the record's conversation, and note what it holds besides."""
        keys = {part: self._key(record, part) for part in self._keys}
        prefers_pair = "prompt" in self._named and "messages" not in self._named
        if record.get(keys["messages"]) not in (None, "") and not prefers_pair:
            turns, read = fields.objects(keys["messages"], record[keys["messages"]]), ["messages"]
        else:
            turns, read = self._pair(record, keys), ["prompt", "query", "response", "history"]
        unread.note_others(record, [keys[part] for part in (*read, "system", "tools")])
        messages = self._messages(turns, unread)
        if system := _optional_text(record, keys["system"]):
            messages.insert(0, {"role": "system", "content": system})
        tools.pair_with_replies(messages)
        return Conversation(messages, tools.definitions(keys["tools"], record.get(keys["tools"])))

    def _key(self, record: dict[str, Any], part: str) -> str:
        keys = self._keys[part]
        filled = [key for key in keys if record.get(key) not in fields.EMPTY]
        return (filled or [key for key in keys if key in record] or keys or [f"({part})"])[0]

    def _pair(self, record: dict[str, Any], keys: dict[str, str]) -> list[Message]:
        remedy = (
            "A conversation has messages, a prompt and a completion, or an instruction and an "
            "output. Name other fields with --map-keys"
        )
        prompt, response = (fields.field(record, keys[x], remedy) for x in ("prompt", "response"))
        cells = [_from_json(prompt), _from_json(response)]
        if all(map(self._is_messages, cells)):  # as a table holds them
            prompt, response = cells
        history = fields.structured(keys["history"], record.get(keys["history"])) or []
        if not (isinstance(history, list) and all(_is_pair(pair) for pair in history)):
            raise DataError("its history is not a list of [question, answer] pairs")
        turns = [
            {"role": role, "content": content}
            for pair in history
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]
        query = _optional_text(record, keys["query"])
        if self._is_messages(prompt):  # whose answers are context, as in TRL
            turns += [turn | {"loss": False} for turn in prompt]
            turns += [{"role": "user", "content": query}] if query else []
        else:
            parts = fields.joined_parts(keys["prompt"], prompt), query
            turns.append({"role": "user", "content": "\n".join(filter(None, parts))})
        if self._is_messages(response):
            return turns + response
        answer = fields.joined_parts(keys["response"], response)
        return [*turns, {"role": "assistant", "content": answer}]

    def _is_messages(self, value: Any) -> bool:
        speakers = {self._role_key, "role", "from"}
        is_list = isinstance(value, list) and bool(value)
        return is_list and all(isinstance(turn, dict) and speakers & turn.keys() for turn in value)

    def _messages(self, turns: list[Message], unread: Unread) -> list[Message]:
        """A call that ShareGPT has as a message of its own joins the answer before it."""
        messages: list[Message] = []
        for turn in turns:
            message = self._message(turn, unread)
            last = messages[-1] if messages else {}
            if message["role"] != _CALL:
                messages.append(message)
            elif last.get("role") == "assistant" and message.keys() <= {"role", "tool_calls"}:
                last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
            else:
                messages.append({"content": ""} | message | {"role": "assistant"})
        return messages

    def _message(self, turn: Message, unread: Unread) -> Message:
        names = (self._role_key, self._content_key), ("from", "value"), ("role", "content")
        present = [pair for pair in names[self._role_key == "role" :] if pair[0] in turn]
        role_key, content_key = (present or names)[0]
        remedy = "Each message needs a role and a content"
        speaker = fields.text(role_key, fields.field(turn, role_key, remedy))
        if speaker not in self._roles:  # a template may skip it in silence
            raise DataError(f"the role {speaker!r} is not one of system, user, assistant, tool")
        message: Message = {"role": self._roles[speaker]}
        read = [role_key, content_key]
        if message["role"] == "assistant":
            read += _add_calls_and_reasoning(message, turn)
        elif message["role"] == "tool":
            read += ["tool_call_id", "name"]
            message |= {key: fields.text(key, turn[key]) for key in read[2:] if turn.get(key)}

        has_no_text = turn.get(content_key) is None and "tool_calls" in message
        content = "" if has_no_text else fields.field(turn, content_key, remedy)
        if message["role"] == _CALL:
            message |= _call_in(content_key, content)
        else:
            message["content"] = _content(content_key, content, message["role"])
        if reasoning.KEY in message and message.get("content", "").lstrip().startswith("<think>"):
            inline = reasoning.split({"content": message["content"]})
            if inline.text not in ("", message[reasoning.KEY].strip()):
                raise DataError(
                    "a message has one reasoning in its content, and another under a key"
                )
            message["content"] = inline.rest["content"]
        marks = {key: _mark(key, turn[key]) for key in _MARKS if turn.get(key) is not None}
        if message["role"] not in ("assistant", _CALL):  # which is never trained on
            marks = {key: is_trained for key, is_trained in marks.items() if not is_trained}
        elif not all(marks.values()):
            message[IS_UNTRAINED] = True
        unread.note_others(turn, [*read, *marks], " of a message")
        return message


def _add_calls_and_reasoning(message: Message, turn: Message) -> list[str]:
    """Return the keys that were read."""
    read = []
    if key := next((key for key in ("tool_calls", _CALL) if turn.get(key)), None):
        if calls := tools.calls(key, turn[key]):
            message["tool_calls"] = calls
        read.append(key)
    if key := next((key for key in _REASONING_KEYS if turn.get(key)), None):
        message[reasoning.KEY] = fields.text(key, turn[key])
        read.append(key)
    return read


def _call_in(key: str, content: Any) -> Message:
    """ShareGPT's call is JSON text, which may follow its reasoning."""
    if not isinstance(content, str):
        return {"tool_calls": tools.calls(key, content)}
    thought = reasoning.split({"content": content if content.lstrip()[:1] not in "[{" else ""})
    calls = {"tool_calls": tools.calls(key, thought.rest["content"] or content)}
    return calls | {reasoning.KEY: thought.text} if thought.text else calls


def _content(key: str, content: Any, role: str) -> str:
    """A tool's reply may be any JSON value."""
    parts = content if isinstance(content, list) else []
    is_parts = parts and all(
        isinstance(part, dict) and {"type", "text"} <= {*part} for part in parts
    )
    if role == "tool" and not (isinstance(content, str) or is_parts):
        return json.dumps(fields.structured(key, content), ensure_ascii=False)
    return fields.joined_parts(key, content)


def _from_json(value: Any) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) and value.startswith("[") else value


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2


def _mark(key: str, value: Any) -> bool:
    """Read a mark that says whether a message is trained on."""
    if value not in (0, 1):  # which False and True equal
        raise DataError(
            f"a message's {key} is {shown(value)}. Only true, false, 1 and 0 are supported"
        )
    return bool(value)


def _optional_text(record: dict[str, Any], key: str) -> str:
    return "" if record.get(key) in (None, [], {}) else fields.joined_parts(key, record[key])
