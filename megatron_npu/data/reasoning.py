"""An answer's reasoning, which comes between <think> tags in its content or under a key."""

import re
from typing import Any, NamedTuple

Message = dict[str, Any]

KEY = "reasoning_content"
_OPEN, _CLOSE = "<think>", "</think>"
_INLINE = re.compile(rf"\s*(?:{_OPEN})?((.*?){_CLOSE}\s*)(.*)", re.DOTALL)


class Thought(NamedTuple):
    """An assistant's message, taken apart."""

    text: str  # the reasoning alone
    as_written: str | None  # if it was inline: from after the opening tag up to the answer
    rest: Message

    def is_in(self, prompt: str, reply: str) -> bool:
        """Whether `reply` has this reasoning, and continues what the prompt says about thinking."""
        if _is_open(prompt) and (_CLOSE not in reply or reply.lstrip().startswith(_OPEN)):
            return False
        if not self.text:
            return True
        return not _is_closed(prompt) and reply.count(self.text) > self.rest["content"].count(
            self.text
        )

    def after(self, prompt: str, marks: tuple[str, str] | None = None) -> str | None:
        """Return what the model writes between a prompt and its answer, or None if it cannot.

        `marks` are those of a model that has others than the <think> tags.
        """
        if marks and self.text and not prompt.endswith(marks[1]):
            return self.text.join(marks)
        if marks:
            return None if self.text else ""
        if _is_closed(prompt):
            return None if self.text else ""
        if prompt.endswith(_OPEN):
            return self.as_written or self.text + _CLOSE
        block = self.as_written or f"\n{self.text}\n{_CLOSE}\n\n"
        if _is_open(prompt):
            return block.removeprefix("\n")
        return _OPEN + block if self.text else ""


def split(message: Message) -> Thought:
    """Take the reasoning out of an assistant's message."""
    rest = {key: value for key, value in message.items() if key != KEY}
    if message.get(KEY):
        return Thought(message[KEY].strip(), None, rest)
    content = message["content"] or ""
    if _CLOSE in content and (found := _INLINE.fullmatch(content)):
        return Thought(found[2].strip(), found[1], rest | {"content": found[3]})
    return Thought("", None, rest)


def under(key: str, message: Message) -> Message:
    """Return a message with its reasoning under a key."""
    thought = split(message)
    return thought.rest | {key: message.get(KEY) or thought.text} if thought.text else thought.rest


def inline(message: Message) -> Message:
    """Return a message with its reasoning at the start of its content."""
    if not message.get(KEY):
        return message
    thought = split(message)
    return thought.rest | {"content": f"{thought.after('')}{message['content']}"}


def has_one_block(text: str) -> bool:
    """Whether a text opens and closes reasoning once."""
    return text.count(_OPEN) == text.count(_CLOSE) == 1


def _is_open(prompt: str) -> bool:
    return prompt.rstrip().endswith(_OPEN)


def _is_closed(prompt: str) -> bool:
    return prompt.rstrip().endswith(_CLOSE)
