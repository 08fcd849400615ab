"""`evaluate` on a whole file, and `generate` on a file of prompts, against Transformers."""

import json

import pytest
import torch

from tests.checkpoints.families import published, reference
from tests.data import corpus
from tests.support import forked
from tests.training.test_packing import CHATS, expected, step_of_transformers


def command(*words, ranks=1):
    result = forked("-m", "megatron_npu", *words, ranks=ranks)
    return [json.loads(line) for line in result.stdout.splitlines() if line[0] == "{"]


@pytest.mark.parametrize("layout", ["pipeline", "tensor"])
@pytest.mark.variations("tensor")
def test_the_loss_on_conversations_counts_each_learned_token_once(tmp_path, layout):
    (path := tmp_path / "held_out.jsonl").write_text(corpus.json_lines(CHATS), encoding="utf-8")
    flags = f"--input {path} --is-instruction-dataset --batch-size 3 --dtype float32"
    flags += f" --{layout}-model-parallel-size 2"
    (result,) = command("evaluate", published("llama"), *flags.split(), ranks=2)
    assert result["loss"] == pytest.approx(expected("llama")[0], abs=1e-4)
    answers = [chat["output"] + "</s>\n" for chat in CHATS]
    tokens = corpus.tokenizer()(answers, add_special_tokens=False).input_ids
    assert result["tokens"] == sum(map(len, tokens))


@pytest.mark.host
def test_a_long_text_is_evaluated_in_pieces(tmp_path):
    (path := tmp_path / "held_out.txt").write_text("\n".join(corpus.sentences(4)), encoding="utf-8")
    pieces = [
        (ids[start : min(start + 7, len(ids) - 1)], ids[start + 1 : start + 8])
        for ids in corpus.tokenizer()(corpus.sentences(4)).input_ids
        for start in range(0, len(ids) - 1, 7)
    ]
    (result,) = command("evaluate", published("gpt2"), "--input", path, "--seq-length", "7")
    loss, _ = step_of_transformers(published("gpt2"), pieces)
    assert result["loss"] == pytest.approx(loss, abs=1e-4)


def test_each_prompt_of_a_batch_is_continued_as_if_it_were_alone(tmp_path):
    texts, tokenizer = corpus.sentences(5, longest=9), corpus.tokenizer()
    records = [{"id": n, "prompt": text} for n, text in enumerate(texts)]
    records.append({"messages": [{"role": "user", "content": "the cat"}]})
    (path := tmp_path / "prompts.jsonl").write_text(corpus.json_lines(records), encoding="utf-8")
    flags = f"--input {path} --batch-size 4 --max-new-tokens 6 --dtype float32"
    lines = command("generate", published("mistral"), *flags.split())
    prompts = tokenizer([*texts, "<user>the cat</s>\n<assistant>"]).input_ids
    for record, ids, line in zip(records, prompts, lines, strict=True):
        whole = reference(published("mistral")).generate(torch.tensor([ids]), max_new_tokens=6)
        before, after = (tokenizer.decode(x, skip_special_tokens=True) for x in (ids, whole[0]))
        assert line == record | {"generated_text": after.removeprefix(before)}


@pytest.mark.host
def test_a_bad_prompt_is_named_before_the_model_is_loaded(tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}\n{"question": "b"}\n')
    result = forked("-m", "megatron_npu", "generate", "no model", "--input", path, check=False)
    assert "line 2: there is no key 'prompt'" in result.stderr
