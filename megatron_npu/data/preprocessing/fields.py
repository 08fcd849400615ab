"""Take a record's fields, or say what is wrong with one."""

import json
from typing import Any

from megatron_npu.data.preprocessing.records import is_valid_unicode
from megatron_npu.errors import DataError

EMPTY: tuple[Any, ...] = (None, "", [], {})


def field(record: dict[str, Any], key: str, remedy: str) -> Any:
    """Return a field that must be there."""
    if key not in record:
        raise DataError(f"there is no key {key!r}, only {list(record)[:10]}. {remedy}")
    return record[key]


def text(key: str, value: Any) -> str:
    """Return the value of `key`, which must be text."""
    if not isinstance(value, str):
        kind = "null" if value is None else f"of the type {type(value).__name__}"
        raise DataError(f"{key!r} is {kind}, and not text. Correct the record, or remove it")
    if not is_valid_unicode(value):
        raise DataError(f"{key!r} holds half of a surrogate pair. Remove that escape")
    return value


def joined_parts(key: str, value: Any) -> str:
    """Return the value of `key`, which is text or a list of OpenAI's text parts."""
    if not (isinstance(value, list) and all(isinstance(part, dict) for part in value)):
        return text(key, value)
    for part in value:
        if (kind := part.get("type", "text")) not in ("text", "input_text", "output_text"):
            raise DataError(f"{key!r} has a part of the type {kind!r:.40}. Only text is supported")
    return "".join(text("text", part.get("text")) for part in value)


def structured(key: str, value: Any) -> Any:
    """Return a list or an object, which tables and ShareGPT's files hold as JSON text."""
    try:
        value = json.loads(value) if isinstance(value, str) and value else value
        text(key, json.dumps(value, ensure_ascii=False))
    except (ValueError, TypeError, RecursionError):
        raise DataError(f"{key!r} is not valid JSON. Correct the record, or remove it") from None
    return value


def objects(key: str, value: Any) -> list[dict[str, Any]]:
    """Return the value of `key`, which is one object or a list of them, as a list."""
    value = structured(key, value)
    listed = [value] if isinstance(value, dict) else value
    if not (isinstance(listed, list) and all(isinstance(each, dict) for each in listed)):
        raise DataError(f"{key!r} is not a list of objects. Correct the record, or remove it")
    return listed
