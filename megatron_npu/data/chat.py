"""Tokenize a conversation with a chat template, and label the answers in it.

Each answer is trained on as it would be generated: after the very prompt that the model would see.
Where the next prompt does not continue that text, the conversation becomes several sequences.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from megatron_npu.data.chat_template import ChatTemplate, Tools
from megatron_npu.data.reasoning import Message
from megatron_npu.errors import DataError

# The label of a token that does not count in the loss.
IGNORED = -100
# The key by which a message of the assistant's says that it is only context.
IS_UNTRAINED = "is_untrained"


class Conversation(NamedTuple):
    """Messages in OpenAI's form, and the tools that they may call."""

    messages: list[Message]
    tools: Tools = None


class Labelled(NamedTuple):
    """A sequence of tokens, and as labels those that are learned among `IGNORED`, unshifted."""

    ids: list[int]
    labels: list[int]


class _Text(NamedTuple):
    text: str
    answers: list[range]


def prefix_of(prefix: str, field: str) -> str:
    """Return the path, without .bin or .idx, of one field of an instruction dataset.

    The names are those of ModelLink, Huawei's training suite, so that its datasets load here.
    """
    return f"{prefix}_packed_{field}_document"


def encode_chat(
    template: ChatTemplate, conversation: Conversation, eod: int | None = None
) -> list[Labelled]:
    """Return the fewest sequences that hold each learned turn. `eod` is appended to each."""
    texts = _texts(template, conversation, borrows_marks=eod is None)
    sequences = [each for text in texts for each in _tokenized(template.tokenizer, text)]
    sequences = [each for each in sequences if any(x != IGNORED for x in each.labels[1:])]
    if not sequences:
        raise DataError(
            "it has no answer to learn. Add a message of the role assistant that is not marked as "
            "untrained, or remove the record"
        )
    ending = [] if eod is None else [eod]
    return [Labelled(ids + ending, labels + ending) for ids, labels in sequences]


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


def _texts(template: ChatTemplate, conversation: Conversation, borrows_marks: bool) -> list[_Text]:
    given, tools = conversation
    messages = [{k: v for k, v in message.items() if k != IS_UNTRAINED} for message in given]
    learned = [i for i, m in enumerate(given) if m["role"] == "assistant" and IS_UNTRAINED not in m]
    texts: list[_Text] = []

    def earlier_answers(text: str) -> list[range] | None:
        """If `text` continues the last of `texts`, it takes that one's place and its answers."""
        if not texts or not text.startswith(kept := texts[-1].text.removesuffix(ending)):
            return None
        *others, last = texts.pop().answers
        return [*others, range(last.start, len(kept))]

    ending = template.final_ending
    for i in learned:
        prompt, reply = template.turn(messages[:i], messages[i], tools)
        if borrows_marks:
            reply += template.borrowed_mark(bool(messages[i].get("tool_calls")))
        answer = range(len(prompt), len(prompt) + len(reply))
        texts.append(_Text(prompt + reply, [*(earlier_answers(prompt) or ()), answer]))
    if learned and learned[-1] < len(messages) - 1:
        whole = template.text(messages, tools)
        if answers := earlier_answers(whole):
            texts.append(_Text(whole, answers))
    return texts


def _tokenized(tokenizer: Any, whole: _Text) -> Iterator[Labelled]:
    """Tokenize a text whole, since its later prompts are too, and find the answers by offset.

    A token may join a prompt's last line break to the answer's first. The model would never see
    that one, so such an answer gets a sequence of its own.
    """
    text, answers = whole
    encoded = _encode(tokenizer, text)
    inside = {at for first, last in encoded.offset_mapping for at in range(first + 1, last)}
    apart = [span for span in answers if span.start in inside and text[span.start - 1] == "\n"]
    for span in apart:
        prompt = _encode(tokenizer, text[: span.start]).input_ids
        reply = _encode(tokenizer, text[span.start : span.stop]).input_ids
        yield Labelled(prompt + reply, [IGNORED] * len(prompt) + reply)
    is_learned = bytearray(len(text) + 1)  # by the offset at which a token ends
    for span in (span for span in answers if span not in apart):
        is_learned[span.start + 1 : span.stop + 1] = b"\1" * len(span)
    pairs = zip(encoded.input_ids, encoded.offset_mapping, strict=True)
    yield Labelled(encoded.input_ids, [x if is_learned[end] else IGNORED for x, (_, end) in pairs])


def _encode(tokenizer: Any, text: str) -> Any:
    """The template writes its own special tokens."""
    return tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
