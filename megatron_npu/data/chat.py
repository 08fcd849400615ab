"""Tokenize a conversation with the tokenizer's chat template, and label the answers in it."""

import contextlib
from collections.abc import Sequence
from typing import Any

from megatron_npu.errors import DataError
from megatron_npu.extras import require

# The label of a token that does not count in the loss.
IGNORED = -100
# The key by which a message of the assistant's says that it is only context.
IS_UNTRAINED = "is_untrained"

Message = dict[str, Any]


# One of Transformers' tokenizers. That is an optional dependency, with loose types.
ChatTokenizer = Any


def prefix_of(prefix: str, field: str) -> str:
    """Return the path, without .bin or .idx, of one field of an instruction dataset.

    The names are those of ModelLink, Huawei's training suite, so that its datasets load here.
    """
    return f"{prefix}_packed_{field}_document"


def encode_chat(tokenizer: ChatTokenizer, messages: list[Message]) -> tuple[list[int], list[int]]:
    """Return a conversation's tokens, and as labels those of the assistant among `IGNORED`.

    The conversation is tokenized whole, and the answers are located in its text. Tokenizing it turn
    by turn could give other tokens at the turns' borders than the model sees when it generates.
    """
    turns = [
        i
        for i, message in enumerate(messages)
        if message["role"] == "assistant" and not message.get(IS_UNTRAINED)
    ]
    messages = [{k: v for k, v in message.items() if k != IS_UNTRAINED} for message in messages]
    text = _render(tokenizer, messages)
    answers = [_answer_in(text, tokenizer, messages[: i + 1]) for i in turns]
    # The template writes its own special tokens.
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    labels = [
        token if any(start < last <= end for start, end in answers) else IGNORED
        for token, (_, last) in zip(encoded.input_ids, encoded.offset_mapping, strict=True)
    ]
    if all(label == IGNORED for label in labels[1:]):
        raise DataError(
            "it has no answer to learn. Add a message of the role assistant that is not marked as "
            "untrained, or remove the record"
        )
    return encoded.input_ids, labels


def closing_tokens(tokenizer: Any, labels: Sequence[int]) -> list[int]:
    """Return the added tokens with which a conversation's last answer ends, such as <|im_end|>."""
    added, closing = set(tokenizer.get_added_vocab().values()), []
    for token in reversed([label for label in labels if label != IGNORED]):
        if not tokenizer.decode([token]).strip():
            continue
        if token not in added:
            break
        closing.append(token)
    return closing[::-1]


def parts_left_out(tokenizer: ChatTokenizer) -> set[str]:
    """Return which of "system" and "reasoning_content" the chat template does not write."""
    user = {"role": "user", "content": "Hello"}
    answer = {"role": "assistant", "content": "Hi"}
    probes = {
        "system": [{"role": "system", "content": "PROBE"}, user, answer],
        "reasoning_content": [user, answer | {"reasoning_content": "PROBE"}],
    }
    left_out = set()
    for part, messages in probes.items():
        with contextlib.suppress(DataError):  # a template that refuses it says so for each record
            if "PROBE" not in _render(tokenizer, messages):
                left_out.add(part)
    return left_out


def _answer_in(text: str, tokenizer: ChatTokenizer, messages: list[Message]) -> tuple[int, int]:
    """Return the start and end in `text` of the last message, with the marks that end it."""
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
        whitespace = len(rest) - len(rest.lstrip())
        reasoning = len(turn) - len(ending) - len(prompt)
        for skipped in (whitespace, reasoning):  # what may lie between the prompt and the answer
            if rest.startswith(answer, skipped):
                return len(prompt), len(prompt) + skipped + _common_length(ending, rest[skipped:])
    raise DataError(
        "the chat template does not continue its own prompt, so the answers cannot be told from "
        "the prompts. Pass another with --chat-template"
    )


def _common_length(first: str, second: str) -> int:
    """The number of characters at their start that two texts have in common."""
    for position, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return position
    return min(len(first), len(second))


def _render(tokenizer: ChatTokenizer, messages: list[Message], **settings: Any) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **settings)
    except (require("jinja2").TemplateError, TypeError) as error:
        raise DataError(f"the chat template refuses it: {error}") from None
