"""What a chat template shows the model before a turn, and what the model writes in that turn.

Templates are written for inference. Many drop or rewrite a turn's reasoning, and each has its own
form for tool calls. We learn a template's habits by rendering a few small conversations.
"""

import functools
import itertools
import json
from collections import Counter
from typing import Any, NamedTuple

from megatron_npu.data import reasoning
from megatron_npu.data.reasoning import Message
from megatron_npu.errors import DataError
from megatron_npu.extras import require

Tools = list[dict[str, Any]] | None

_PROBE = "QZXPROBE"
_USER: Message = {"role": "user", "content": "Hello"}
_ANSWER: Message = {"role": "assistant", "content": _PROBE}
_FUNCTION = {
    "name": "probe_tool",
    "description": "A probe.",
    "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}},
}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {"id": "0" * 9, "type": "function"}
_CALLING: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [_CALL | {"function": {"name": "probe_call", "arguments": {"x": "y"}}}],
}
_REPLY: Message = {"role": "tool", "content": _PROBE, "tool_call_id": "0" * 9, "name": "probe_call"}
_REASONING_KEYS = (reasoning.KEY, "thinking", "reasoning")
_THINKING = {"enable_thinking": True, "thinking": True}
ANOTHER = "Pass another with --chat-template"


class Turn(NamedTuple):
    """The model sees `prompt`, and writes `reply`."""

    prompt: str
    reply: str


class _CallStyle(NamedTuple):
    no_content: str | None  # the content of a message that only calls
    has_text_arguments: bool


class ChatTemplate:
    """The template of one of Transformers' tokenizers. `enable_thinking` is passed on to it."""

    def __init__(self, tokenizer: Any, enable_thinking: bool | None = None) -> None:
        self.tokenizer, self.enable_thinking = tokenizer, enable_thinking

    def text(self, messages: list[Message], tools: Tools = None) -> str:
        """Return a whole conversation as the template writes it."""
        return self._render(messages, tools, self.enable_thinking)

    def prompt(self, messages: list[Message], tools: Tools = None) -> str:
        """Return what the model sees before it answers these messages."""
        return self._render(messages, tools, self.enable_thinking, add_generation_prompt=True)

    def turn(self, history: list[Message], message: Message, tools: Tools) -> Turn:
        """Return the assistant's `message` as it would be generated after `history`."""
        if not history:
            raise DataError("it starts with the assistant. Start it with the user or the system")
        turn = self._turn(history, message, tools)
        names = Counter(call["function"]["name"] for call in message.get("tool_calls", ()))
        if any(turn.reply.count(name) < count for name, count in names.items()):
            raise DataError(f"the chat template does not write all of its tool_calls. {ANOTHER}")
        return turn

    def _turn(self, history: list[Message], message: Message, tools: Tools) -> Turn:
        thought = reasoning.split(message)
        modes = [self.enable_thinking]
        if thought.text and self.enable_thinking is None:  # the template may need to be asked
            modes.append(True)
        written = message if self._reasoning_key else reasoning.inline(message)
        prompts = []
        for mode in modes:
            prompt = self._render(history, tools, mode, add_generation_prompt=True)
            whole = self._render([*history, written], tools, mode)
            reply = _after(prompt, whole, history[-1])
            if reply is not None and thought.is_in(prompt, reply):
                return Turn(prompt, reply)
            prompts.append(prompt)
        for prompt in prompts:
            if (start := thought.after(prompt, self._own_block)) is not None:
                return Turn(prompt, start + self._answer(history, thought.rest, tools))
        raise DataError(f"it has reasoning, and the chat template's prompt allows none. {ANOTHER}")

    def _answer(self, history: list[Message], message: Message, tools: Tools) -> str:
        """Return the conversation's text from where the last message's own text or calls begin."""
        header, probe, _ = self.text([*history, _ANSWER], tools).rpartition(_PROBE)
        hidden = message["content"].replace("</think>", _PROBE)  # at which a template may cut
        whole = self.text([*history, message | {"content": hidden}], tools)
        if not (probe and (whole.startswith(header) or message.get("tool_calls"))):
            raise DataError(f"its answers cannot be found in the chat template's text. {ANOTHER}")
        return whole[_common_length(header, whole) :].replace(_PROBE, "</think>")

    @functools.cached_property
    def final_ending(self) -> str:
        """What follows the mark that ends a turn only if the conversation ends there too."""
        last, earlier = self._endings
        marks = tuple(self.tokenizer.get_added_vocab())
        for cut in range(_common_length(last, earlier), 0, -1):
            if last[:cut].strip() and (last[cut - 1].isspace() or last[:cut].endswith(marks)):
                return last[cut:]
        return ""

    @functools.cache  # noqa: B019
    def borrowed_mark(self, after_calls: bool) -> str:
        """Return the next speaker's mark, if that is all that ends a turn, as in GLM's template."""
        last, following = self._endings
        if last.strip():
            return ""
        if after_calls:
            calling = self._probe([_USER, _CALLING]) or ""
            following = (self._probe([_USER, _CALLING, _REPLY]) or "").removeprefix(calling)
        else:
            following = following.removeprefix(last)
        for mark in sorted(self.tokenizer.get_added_vocab(), key=len, reverse=True):
            if mark.strip() and following.lstrip().startswith(mark):
                return following[: following.index(mark)] + mark
        return ""

    @functools.cached_property
    def _endings(self) -> tuple[str, str]:
        """What follows an answer at the end of a conversation, and before the user's next turn."""
        last, earlier = (self._probe([_USER, _ANSWER, *rest]) or "" for rest in ([], [_USER]))
        return last.partition(_PROBE)[2], earlier.partition(_PROBE)[2]

    @functools.cached_property
    def left_out(self) -> set[str]:
        """The parts of a conversation that the template skips without a complaint."""
        hi, system = _ANSWER | {"content": "Hi"}, _ANSWER | {"role": "system"}
        probes = {
            "user": (self._probe([_ANSWER | {"role": "user"}]), _PROBE),
            "a later system message": (self._probe([_USER, hi, system, _USER]), _PROBE),
            "system": (self._probe([system, _USER]), _PROBE),
            "tools": (self._probe([_USER], _TOOLS), _FUNCTION["name"]),
            "tool": (self._probe([_USER, _CALLING, _REPLY], _TOOLS), _PROBE),
            "content beside tool_calls": (self._probe([_USER, _CALLING | _ANSWER]), _PROBE),
        }
        return {part for part, (text, word) in probes.items() if text and str(word) not in text}

    @functools.cached_property
    def _reasoning_key(self) -> str | None:
        answers = {"role": "assistant", "content": "Hi"}, _in_style(_CALLING, self._call_style)
        for answer, key in itertools.product(answers, _REASONING_KEYS):
            if _PROBE in self._try([_USER, answer | {key: _PROBE}], **_THINKING):
                return key
        return None

    @functools.cached_property
    def _own_block(self) -> tuple[str, str] | None:
        """What surrounds the reasoning before a call, in a template that has no <think> tags."""
        calling = _in_style(_CALLING, self._call_style)
        prompt = self._try([_USER], add_generation_prompt=True, **_THINKING)
        plain, keyed = (
            self._try([_USER, calling | extra], **_THINKING).removeprefix(prompt)
            for extra in ({}, {self._reasoning_key or "": _PROBE})
        )
        before, probe, after = keyed.removesuffix(plain).partition(_PROBE)
        is_own = probe and keyed.endswith(plain) and "</think>" not in after
        return (before, after) if is_own else None

    @functools.cached_property
    def _takes_inline_reasoning(self) -> bool:
        """Whether the template has <think> tags of its own, and does not double a message's."""
        keyed = {"role": "assistant", "content": "Hi", self._reasoning_key or "": _PROBE}
        inline = reasoning.inline({"role": "assistant", "content": "Hi", reasoning.KEY: _PROBE})
        texts = (self._try([_USER, x], **_THINKING) for x in (keyed, inline))
        return all(reasoning.has_one_block(text.rpartition("Hello")[2]) for text in texts)

    @functools.cached_property
    def _call_style(self) -> _CallStyle:
        for has_text, no_content in itertools.product((False, True), ("", None)):
            style = _CallStyle(no_content, has_text)
            text = self._try([_USER, _in_style(_CALLING, style)])
            if "probe_call" in text and "{'x'" not in text:  # which would be Python's, not JSON
                return style
        return _CallStyle("", False)

    def _as_it_takes(self, message: Message) -> Message:
        if message.get("tool_calls"):
            message = _in_style(message, self._call_style)
        is_as_it_takes = self._takes_inline_reasoning and not message.get(reasoning.KEY)
        if message["role"] == "assistant" and self._reasoning_key and not is_as_it_takes:
            return reasoning.under(self._reasoning_key, message)
        return message

    def _render(
        self, messages: list[Message], tools: Tools, thinks: bool | None, **settings: Any
    ) -> str:
        if thinks is not None:  # DeepSeek's templates have the second name
            settings |= {"enable_thinking": thinks, "thinking": thinks}
        return self._apply([*map(self._as_it_takes, messages)], tools=tools, **settings)

    def _apply(self, messages: list[Message], **settings: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **settings)
        except (require("jinja2").TemplateError, TypeError, ValueError) as error:
            raise DataError(f"the chat template refuses it: {error}") from None

    def _probe(self, messages: list[Message], tools: Tools = None) -> str | None:
        """A template that refuses a probe will say so for each record of that kind."""
        try:
            return self.text(messages, tools)
        except DataError:
            return None

    def _try(self, messages: list[Message], **settings: Any) -> str:
        try:
            return self._apply(messages, **settings)
        except DataError:
            return ""


def _in_style(message: Message, style: _CallStyle) -> Message:
    def written(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    calls = message["tool_calls"]
    return message | {
        "content": message["content"] or style.no_content,
        "tool_calls": [*map(written, calls)] if style.has_text_arguments else calls,
    }


def _after(prompt: str, whole: str, last: Message) -> str | None:
    """Return what follows the prompt in a text, whose turns before the `last` may be rewritten."""
    if whole.startswith(prompt):
        return whole[len(prompt) :]
    ending = (last["content"] or "").strip()[-20:]
    if not (ending and ending in prompt):
        return None
    _, found, reply = whole.rpartition(prompt[prompt.rindex(ending) :])
    return reply if found else None


def _common_length(first: str, second: str) -> int:
    """The number of characters at their start that two texts have in common."""
    return sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, first, second)))
