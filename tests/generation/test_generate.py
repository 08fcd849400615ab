"""Generation, against Transformers'."""

from pathlib import Path

import pytest
import torch

from megatron_npu.errors import MegatronNpuError
from megatron_npu.features.decoding import search
from megatron_npu.generation import Generator, generate
from tests.checkpoints import families
from tests.checkpoints.families import command, convert, converted, published, reference
from tests.data import corpus
from tests.harness import workload
from tests.support import ON_NPU, Calls, command_line

PROMPT = [1, 300, 17, 280, 45]
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8}


def theirs(family, eos=2, **settings):
    model = reference(published(family))
    output = model.generate(torch.tensor([PROMPT]), eos_token_id=eos, pad_token_id=0, **settings)
    return output[0, len(PROMPT) :].tolist()


def ours(checkpoint, layout, *runs):
    with workload.model_parallel(**layout):
        model = Generator.from_pretrained(checkpoint, dtype=torch.float32).model
        return [generate(model, PROMPT, max_new_tokens=10, **settings) for settings in runs]


@families.each(quick=("llama", "qwen3_moe", "bloom", "gpt2", "deepseek_v32", "qwen3_next"))
def test_greedy_tokens(family):
    assert ours(converted(family), {}, {}) == [theirs(family, None, max_new_tokens=10)]


def test_beam_search_and_the_end_of_text():
    free = theirs("llama", None, max_new_tokens=10, num_beams=3)
    runs = [
        {"num_beams": n, "eos_token_ids": [free[i]]} for n, i in ((3, 2), (2, 7), (4, 9), (1, 0))
    ]
    expected = [
        theirs("llama", run["eos_token_ids"], max_new_tokens=10, num_beams=run["num_beams"])
        for run in runs
    ]
    assert ours(converted("llama"), {}, {"num_beams": 3}, *runs) == [free, *expected]


@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}], ids=str)
@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe"])
@pytest.mark.variations("gpt2-{'pp': 2}", "qwen3_moe-{'tp': 2}")
def test_all_ranks_generate_what_one_does(ranks, family, layout):
    runs = {}, {"num_beams": 2}, SAMPLING | {"seed": 5}
    first, second = ranks(2).call_all(ours, converted(family), layout, *runs, SAMPLING)
    assert first == second
    assert first[:3] == ours(converted(family), {}, *runs)
    assert first[0] != first[2]


@pytest.mark.host
def test_sampling_draws_from_transformers_distribution():
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    expected = logits = torch.randn(1, 100)
    for warp in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(20), TopPLogitsWarper(0.8)):
        expected = warp(None, expected)
    actual = search.probabilities(logits[0], search.Settings(**SAMPLING))
    torch.testing.assert_close(actual, expected.softmax(1)[0])


def test_text_streams_in_pieces_over_a_cache(model_parallel):
    generator = Generator.from_pretrained(converted("llama"), dtype=torch.bfloat16)
    tokenizer = corpus.tokenizer()
    with Calls() as calls:
        pieces = list(generator.stream("the cat", chat=True, max_new_tokens=12))
    prompt = tokenizer("<user>the cat</s>\n<assistant>").input_ids
    tokens = generate(generator.model, prompt, max_new_tokens=12)
    assert "".join(pieces) == tokenizer.decode(tokens, skip_special_tokens=True)
    assert len(pieces) > 3
    assert calls.counts["npu::npu_fused_infer_attention_score"] == 2 * 11 * ON_NPU


@pytest.mark.host
def test_bad_requests_are_refused(model_parallel):
    model = Generator.from_pretrained(converted("gpt2")).model
    for prompt, settings, message in [
        (PROMPT, {"max_new_tokens": 125}, "need 129 positions"),
        ([331], {"max_new_tokens": 1}, "below 331"),
        (PROMPT, {"top_p": 0.5}, "need do_sample"),
        (PROMPT, {"do_sample": True, "temperature": 0}, "above 0"),
    ]:
        with pytest.raises(MegatronNpuError, match=message):
            generate(model, prompt, **settings)
    assert "no torch_dist checkpoint" in command("generate", Path(__file__).parent, "--prompt", "a")


@pytest.mark.host
@pytest.mark.newest
def test_the_command_prints_the_continuation_and_nothing_else(model_parallel):
    generator = Generator.from_pretrained(converted("llama"), dtype=torch.float32)
    expected = generator.generate("the cat", max_new_tokens=6, do_sample=True, seed=3)
    flags = ("--prompt", "the cat", "--max-new-tokens", 6, "--do-sample", "--seed", 3)
    printed = command_line("generate", converted("llama"), *flags, "--dtype", "float32").stdout
    assert printed == expected + "\n"


@pytest.mark.newest
@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is"),
        ("openai-community/gpt2", "Alan Turing theorized that"),
    ],
    ids=["SmolLM2", "GPT-2"],
)
@pytest.mark.exhaustive
def test_a_published_model_writes_transformers_text(tmp_path, name, prompt):
    from transformers import AutoTokenizer

    flags = ("--prompt", prompt, "--max-new-tokens", 16, "--dtype", "float32")
    actual = command_line("generate", convert(name, tmp_path / "model"), *flags).stdout
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = reference(name).generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=16)
    assert prompt + actual == tokenizer.decode(tokens[0], skip_special_tokens=True) + "\n"
