"""Bring a record's tools and their calls into the form that Transformers' templates take."""

from typing import Any

from megatron_npu.data.chat_template import Tools
from megatron_npu.data.preprocessing import fields
from megatron_npu.data.reasoning import Message
from megatron_npu.errors import DataError

_ARGUMENTS = ("arguments", "parameters", "args", "input")


def definitions(key: str, value: Any) -> Tools:
    """ShareGPT's files give bare functions, which OpenAI's wrap."""
    if value in fields.EMPTY:
        return None
    listed = fields.objects(key, value)
    wrapped = [{"type": "function", "function": x} if _is_bare(x) else x for x in listed]
    return wrapped or None


def _is_bare(tool: dict[str, Any]) -> bool:
    return "name" in tool and "function" not in tool


def calls(key: str, value: Any) -> list[dict[str, Any]]:
    """Return calls whose arguments are objects. OpenAI's files hold those as JSON text."""
    found = []
    for call in fields.objects(key, value):
        (function,) = fields.objects("function", call.get("function") or call)[:1] or [{}]
        name = fields.text("name", fields.field(function, "name", "Each tool call needs a name"))
        given = next((function[key] for key in _ARGUMENTS if key in function), None)
        if given is None and (others := function.keys() - {"name", "id", "type", *_ARGUMENTS}):
            raise DataError(f"a tool call has {min(others)!r:.40}, and no arguments. Rename that")
        if not isinstance(arguments := fields.structured("arguments", given) or {}, dict):
            raise DataError("a tool call's arguments are not an object. Correct the record")
        function = {"name": name, "arguments": arguments}
        found.append({"id": call.get("id"), "type": "function", "function": function})
    return found


def pair_with_replies(messages: list[Message]) -> None:
    """Give each call an id, and each reply its call's id and name, since some templates demand it.

    A reply without an id answers the earliest call that has none yet.
    """
    waiting: list[dict[str, Any]] = []
    count = 0
    for message in messages:
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", ()))
            for call in waiting:
                count += 1
                call["id"] = call["id"] or f"{count:09}"  # Mistral's have nine characters
        elif message["role"] == "tool" and waiting:
            named = [call for call in waiting if call["id"] == message.get("tool_call_id")]
            waiting.remove(call := (named or waiting)[0])
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])
