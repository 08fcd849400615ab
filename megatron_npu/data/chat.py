"""A conversation as tokens, by the tokenizer's chat template, with labels for the answers."""

import itertools
from typing import Any

from megatron_npu.errors import DataError
from megatron_npu.extras import require

IGNORED = -100
Message = dict[str, Any]


def prefix_of(prefix: str, field: str) -> str:
    """The name, less .bin and .idx, that ModelLink gives a field of instruction data."""
    return f"{prefix}_packed_{field}_document"


def encode_chat(tokenizer: Any, messages: list[Message]) -> tuple[list[int], list[int]]:
    text = _render(tokenizer, messages)
    turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    answers = [_answer_in(text, tokenizer, messages[: i + 1]) for i in turns]
    # The template writes its own special tokens.
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    labels = [
        token if any(start < last <= end for start, end in answers) else IGNORED
        for token, (_, last) in zip(encoded.input_ids, encoded.offset_mapping, strict=True)
    ]
    if all(label == IGNORED for label in labels[1:]):
        raise DataError("it has no answer to learn. Add a message of the role assistant")
    return encoded.input_ids, labels


def _answer_in(text: str, tokenizer: Any, messages: list[Message]) -> tuple[int, int]:
    """Where the last of these messages lies in `text`, with the marks that end it."""
    if len(messages) == 1:
        raise DataError("it starts with the assistant. Start it with the user or the system")
    prompt = _render(tokenizer, messages[:-1], add_generation_prompt=True)
    turn = _render(tokenizer, messages)
    if text.startswith(prompt) and text.startswith(turn):
        return len(prompt), len(turn)
    # Some templates write the last turn differently: with its reasoning, or with a final EOS.
    answer = messages[-1]["content"].rpartition("</think>")[2].strip()
    if text.startswith(prompt) and answer in turn:
        ending, rest = turn[turn.rfind(answer) :], text[len(prompt) :]
        for skipped in (len(rest) - len(rest.lstrip()), len(turn) - len(ending) - len(prompt)):
            if rest.startswith(answer, skipped):
                shared = itertools.takewhile(bool, map(str.__eq__, ending, rest[skipped:]))
                return len(prompt), len(prompt) + skipped + sum(shared)
    raise DataError(
        "the chat template does not continue its own prompt, so the answers cannot be told from "
        "the prompts. Pass another with --chat-template"
    )


def _render(tokenizer: Any, messages: list[Message], **settings: Any) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **settings)
    except (require("jinja2").TemplateError, TypeError) as error:
        raise DataError(f"the chat template refuses it: {error}") from None
