"""Labels under the published chat templates that the trl package ships.

The oracle is the rule itself: each answer follows the very tokens that inference would show.
"""

import copy
import functools
import importlib.metadata
import itertools
import json
import re

import pytest

from megatron_npu.data.chat import IGNORED, Conversation, encode_chat
from megatron_npu.data.chat_template import ChatTemplate
from megatron_npu.data.preprocessing.conversations import ConversationReader
from megatron_npu.data.preprocessing.encoders import ChatEncoder
from megatron_npu.data.preprocessing.unread import Unread
from megatron_npu.errors import DataError
from tests.data import corpus

pytestmark = [pytest.mark.host, pytest.mark.newest]

FOLDER = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
# The others are trl's own, or take only images' messages, or have no generation prompt.
_NOT_FOR_TEXT = re.compile("_training|idefics|llava|smolvlm")
PUBLISHED = sorted(x.stem for x in FOLDER.glob("*.jinja") if not _NOT_FOR_TEXT.search(x.name))
QUICK = ("deepseek_r1_distill", "qwen3", "qwen3_thinking_2507", "glm4moe", "gptoss", "llama3_1")
MARKS = re.compile(r"<[|｜][^\s<>'\"]+?>|</?think>|<(?:start|end)_of_turn>")  # noqa: RUF001


@functools.cache
def tokenizer_with(name):
    tokenizer = copy.deepcopy(_plain_tokenizer())
    tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer.add_tokens(sorted(set(MARKS.findall(tokenizer.chat_template))), special_tokens=True)
    return tokenizer


_plain_tokenizer = functools.cache(corpus.tokenizer)


def turns_of(name, record, enable_thinking=None):
    """Return what precedes each learned stretch, that stretch, and the number of sequences."""
    tokenizer = tokenizer_with(name)
    encoder = ChatEncoder(ChatTemplate(tokenizer, enable_thinking), None, ConversationReader())
    sequences, all_labels = encoder.encode(encoder.select(copy.deepcopy(record), Unread()))
    prompts, answers = [], []
    for ids, labels in zip(sequences, all_labels, strict=True):
        start = 0
        for is_learned, run in itertools.groupby(labels, lambda label: label != IGNORED):
            end = start + len(list(run))
            if is_learned:
                prompts.append(tokenizer.decode(ids[:start]))
                answers.append(tokenizer.decode(ids[start:end]))
            start = end
    return prompts, answers, len(sequences)


def at_inference(name, messages, **settings):
    template = tokenizer_with(name).apply_chat_template
    return template(messages, tokenize=False, add_generation_prompt=True, **settings)


def chat(*answers):
    pairs = (
        ({"role": "user", "content": f"Question {i}"}, {"role": "assistant"} | answer)
        for i, answer in enumerate(answers)
    )
    return [message for pair in pairs for message in pair]


PLAIN = chat({"content": "First"}, {"content": "Second"})
INLINE = chat(*({"content": f"<think>\nHm{i}\n</think>\n\nSo{i}"} for i in range(2)))
KEYED = chat(*({"content": f"So{i}", "reasoning_content": f"Hm{i}"} for i in range(2)))
each_template = pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in QUICK else pytest.mark.exhaustive) for x in PUBLISHED]
)


@each_template
def test_each_answer_follows_the_prompt_that_inference_shows(name):
    prompts, answers, _ = turns_of(name, {"messages": PLAIN})
    for i, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        assert prompt == at_inference(name, PLAIN[: 2 * i + 1])
        assert answer.count(PLAIN[2 * i + 1]["content"]) == 1
        assert "Question" not in answer
    assert len(answers) == 2


@each_template
@pytest.mark.parametrize("messages", [INLINE, KEYED], ids=["inline", "under a key"])
def test_reasoning_is_learned_in_every_turn(name, messages):
    prompts, answers, _ = turns_of(name, {"messages": messages})
    assert len(answers) == 2
    for i, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        assert re.search(f"Hm{i}.+So{i}", answer, re.DOTALL)
        turn = prompt.partition(f"Question {i}")[2] + answer
        assert turn.count("<think>") == turn.count("</think>") <= 1
    first = [at_inference(name, messages[:1], **x) for x in ({}, THINKING)]
    assert prompts[0] in first


THINKING = {"enable_thinking": True, "thinking": True}
EOS = "<｜end▁of▁sentence｜>"  # noqa: RUF001


@pytest.mark.parametrize(
    ("name", "messages", "last", "sequences"),
    [
        ("deepseek_r1_distill", INLINE, f"Hm1\n</think>\n\nSo1{EOS}", 2),
        ("deepseek_r1_distill", KEYED, f"Hm1\n</think>\n\nSo1{EOS}", 2),
        ("deepseek_r1_distill", PLAIN, f"\n</think>\n\nSecond{EOS}", 2),
        ("deepseek_r1_distill_v2", INLINE, f"<think>\nHm1\n</think>\n\nSo1{EOS}", 2),
        ("deepseek_r1_distill_v2", PLAIN, f"Second{EOS}", 1),
        ("qwen3_thinking_2507", KEYED, "Hm1\n</think>\n\nSo1<|im_end|>\n", 2),
        ("qwen3", INLINE, "<think>\nHm1\n</think>\n\nSo1<|im_end|>\n", 2),
        ("qwen2_5", PLAIN, "Second<|im_end|>\n", 1),
        ("qwen2_5", KEYED, "<think>\nHm1\n</think>\n\nSo1<|im_end|>\n", 2),
        ("phi3", PLAIN, "Second<|end|>\n</s>", 1),
        ("gptoss", PLAIN, "<|channel|>final<|message|>Second<|return|>", 2),
        ("glm4moe", PLAIN, "\n<think></think>\nSecond<|user|>", 1),
    ],
)
def test_the_last_answer_and_the_number_of_sequences(name, messages, last, sequences):
    prompts, answers, count = turns_of(name, {"messages": messages})
    assert (prompts[1], answers[1], count) == (at_inference(name, messages[:3]), last, sequences)


def test_enable_thinking_reaches_the_template():
    prompts, answers, _ = turns_of("qwen3", {"messages": KEYED[:2]}, enable_thinking=False)
    assert prompts == [at_inference("qwen3", KEYED[:1], enable_thinking=False)]
    assert answers == ["So0<|im_end|>\n"]


def test_no_token_joins_a_prompts_line_break_to_an_answers():
    tokenizer = copy.deepcopy(tokenizer_with("qwen3_thinking_2507"))
    tokenizer.add_tokens(["\n\n"])  # as Qwen's has
    ((ids, labels),) = encode_chat(ChatTemplate(tokenizer), Conversation(PLAIN[:2]))
    prompt = tokenizer(at_inference("qwen3_thinking_2507", PLAIN[:1]), add_special_tokens=False)
    assert ids[: labels.count(IGNORED)] == prompt.input_ids


ARGUMENTS = {"city": "Oslo", "days": 1.5}
PROPERTIES = {"city": {"type": "string", "description": "Where."}}
FUNCTION = {"name": "forecast", "description": "Tells the weather."}
FUNCTION["parameters"] = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "000000001", "type": "function"}
OPENAI = {
    "tools": TOOLS,
    "messages": [
        {"role": "user", "content": "Question"},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [
                CALL | {"function": {"name": "forecast", "arguments": json.dumps(ARGUMENTS)}}
            ],
        },
        {"role": "tool", "tool_call_id": CALL["id"], "content": "Drizzle"},
        {"role": "assistant", "content": "Wet"},
    ],
}
SHAREGPT = {
    "tools": json.dumps([FUNCTION]),
    "conversations": [
        {"from": "human", "value": "Question"},
        {
            "from": "function_call",
            "value": json.dumps({"name": "forecast", "arguments": ARGUMENTS}),
        },
        {"from": "observation", "value": "Drizzle"},
        {"from": "gpt", "value": "Wet"},
    ],
}
WITH_TOOLS = re.compile("qwen2_5$|qwen3|glm|gptoss|llama3_[12]$|nemotron|gemma4|mistral_[lm]")


@each_template
def test_calls_are_learned_and_replies_are_not(name):
    try:
        prompts, (call, answer), _ = result = turns_of(name, OPENAI)
    except DataError as error:
        refusal = str(error)
    else:
        assert turns_of(name, SHAREGPT) == result
        assert prompts[0] == at_inference(name, OPENAI["messages"][:1], tools=TOOLS)
        assert all(word in call for word in ("forecast", "Oslo", "1.5"))
        assert '\\"' not in call  # as JSON within JSON would have
        assert "Tells the weather" in prompts[0]
        assert "Drizzle" in prompts[1]
        assert "Wet" in answer
        assert "Drizzle" not in call + answer
        return
    assert not WITH_TOOLS.match(name)
    assert "chat template" in refusal


def test_a_call_as_qwen_writes_it_and_glms_mark_after_one():
    _, (call, _), count = turns_of("qwen2_5", OPENAI)
    written = json.dumps({"name": "forecast", "arguments": ARGUMENTS})
    assert (call, count) == (f"<tool_call>\n{written}\n</tool_call><|im_end|>\n", 1)
    assert turns_of("glm4moe", OPENAI)[1][0].endswith("</tool_call><|observation|>")


@pytest.mark.parametrize("name", ["corpus.parquet", "corpus.json"])
def test_a_table_or_an_array_of_calls_gives_what_lines_give(tmp_path, name):
    def record(arguments):
        call = CALL | {"function": {"name": "forecast", "arguments": arguments}}
        calling = {"role": "assistant", "tool_calls": [call]}
        return {"tools": TOOLS, "messages": [OPENAI["messages"][0], calling]}

    records = [record(ARGUMENTS), record({"land": "Peru"})]
    flags = f"--is-instruction-dataset --chat-template {FOLDER}/qwen2_5.jinja"
    content = corpus.parquet(records) if name.endswith("t") else json.dumps(records)
    expected = corpus.preprocess(tmp_path / "lines", corpus.json_lines(records), flags)
    assert isinstance(expected, dict)
    assert corpus.preprocess(tmp_path, content, flags, name) == expected


def test_reasoning_before_a_call_is_written_as_each_model_writes_it():
    question, calling, reply, answer = OPENAI["messages"]
    thinking = [x | {"reasoning_content": f"Hm{i}"} for i, x in enumerate((calling, answer))]
    record = OPENAI | {"messages": [question, thinking[0], reply, thinking[1]]}
    assert turns_of("gptoss", record)[1][1] == (
        "<|channel|>analysis<|message|>Hm1<|end|><|start|>assistant<|channel|>final<|message|>Wet"
        "<|return|>"
    )
    call, final = turns_of("gemma4", record)[1]
    assert call.startswith("<|channel>thought\nHm0\n<channel|><|tool_call>")
    assert final.startswith("<|channel>thought\nHm1\n<channel|>Wet")


def test_reasoning_is_learned_once_and_an_answer_may_mention_its_tags():
    twice = chat({"content": "<think>Hm</think>So", "reasoning_content": "Hm"})
    assert turns_of("qwen3", {"messages": twice})[1][0].count("Hm") == 1
    mention = chat({"content": "Write </think> last.", "reasoning_content": "Hm"})
    (answer,) = turns_of("deepseek_r1_distill", {"messages": mention})[1]
    assert answer == f"Hm\n</think>\n\nWrite </think> last.{EOS}"


def test_a_template_that_drops_the_text_is_refused():
    with pytest.raises(DataError, match="does not write a user's messages"):
        turns_of("smolvlm", {"messages": PLAIN})
