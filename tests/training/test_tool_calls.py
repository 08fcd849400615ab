"""SmolLM2 learns to call tools from made-up conversations, and does so in Transformers."""

import json
import random
import re

import pytest

from tests.checkpoints.families import convert, reference
from tests.data import corpus
from tests.skips import needs_training
from tests.support import forked

pytestmark = [needs_training, pytest.mark.host, pytest.mark.newest, pytest.mark.exhaustive]

# SmolLM2-135M's own template has no tools.
TEMPLATE = (
    "<|im_start|>system\nTools: {{ tools | map(attribute='function.name') | join(', ') }}"
    "<|im_end|>\n{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUESTIONS = {
    "get_weather": ["What is the weather in {}?", "Is it raining in {}?", "How warm is {} today?"],
    "get_time": ["What time is it in {}?", "Is it late in {}?", "Tell me the hour in {}."],
}
REPLIES = {"get_weather": ["sunny", "wet", "cold"], "get_time": ["noon", "midnight", "early"]}
TOOLS = [{"type": "function", "function": {"name": name}} for name in QUESTIONS]
CITIES = "Paris Rome Tokyo Cairo Lima Oslo Havana Delhi Berlin Dublin Vienna Seoul Quito Accra"


def conversation(chance):
    name, city = chance.choice([*QUESTIONS]), chance.choice(CITIES.split())
    call = {"name": name, "arguments": json.dumps({"city": city})}
    reply = chance.choice(REPLIES[name])
    messages = [
        {"role": "user", "content": chance.choice(QUESTIONS[name]).format(city)},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": reply},
        {"role": "assistant", "content": f"It is {reply} in {city}."},
    ]
    return {"tools": TOOLS, "messages": messages}


def test_it_makes_a_well_formed_call_for_an_unseen_request_and_stops(tmp_path):
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    base = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", ignore_patterns="*/*")
    chance = random.Random(0)
    (tmp_path / "chats.jsonl").write_text(
        corpus.json_lines(conversation(chance) for _ in range(200))
    )
    (tmp_path / "tools.jinja").write_text(TEMPLATE)
    flags = f"--load {base} --save run --data-path chats.jsonl --is-instruction-dataset --pack"
    flags += " --chat-template tools.jinja --seq-length 512 --lr 3e-4 --train-iters 12"
    forked("-m", "megatron_npu.pretrain_gpt", *flags.split(), "--no-save-optim", cwd=tmp_path)

    tuned = convert(tmp_path / "run", tmp_path / "tuned")
    tokenizer = AutoTokenizer.from_pretrained(tuned)
    asked = [{"role": "user", "content": "Will it be sunny in Madrid?"}]
    prompt = tokenizer.apply_chat_template(
        asked, TOOLS, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = reference(tuned).generate(**prompt, max_new_tokens=60, do_sample=False)
    written = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :])
    call = re.fullmatch(r"<call>(.*)</call><\|im_end\|>", written)
    assert call, written
    assert json.loads(call[1]) == {"name": "get_weather", "arguments": {"city": "Madrid"}}
