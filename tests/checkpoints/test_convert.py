"""`megatron-npu convert`, with Transformers as the oracle."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from megatron_npu.checkpoints.huggingface import folders
from tests.checkpoints import families
from tests.checkpoints.families import (
    SETTINGS,
    assert_logits,
    assert_same_bits,
    command,
    convert,
    converted,
    our_logits,
    published,
    reference,
    tensors_in,
)
from tests.harness import workload
from tests.harness.job import Job
from tests.harness.ranks import RankError
from tests.skips import release_in
from tests.support import write_files


@families.each(quick=(*families.FIRST, "deepseek_v3", "gpt_oss", "gemma2", "gemma3_text"))
def test_the_logits_are_transformers_on_one_and_two_tensor_ranks(ranks, family):
    expected = reference(published(family))
    assert_logits(our_logits(converted(family)), expected)
    if family == "deepseek_v32" or (family == "qwen3_next" and release_in(before="0.21")):
        with pytest.raises(RankError, match="needs sequence_parallel"):  # as training has it
            ranks(2).call(our_logits, converted(family), 2)
        return
    assert_logits(ranks(2).call(our_logits, converted(family), 2), expected)
    assert_logits(ranks(2).call(our_logits, published(family), 2), expected)


@pytest.mark.host
@pytest.mark.parametrize("family", SETTINGS)
def test_the_round_trip_returns_the_same_bits_and_files(tmp_path, family):
    back = convert(converted(family), tmp_path / "back")
    assert_same_bits(back, published(family))
    for name in ("config.json", "generation_config.json"):
        ours, theirs = (json.loads((f / name).read_text()) for f in (back, published(family)))
        assert ours == theirs
    ours, theirs = map(AutoTokenizer.from_pretrained, (back, published(family)))
    assert (ours("the cat"), ours.chat_template) == (theirs("the cat"), theirs.chat_template)


@pytest.mark.host
def test_bf16_in_shards_goes_both_ways(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_SHARD_BYTES", (30_000, 30_000))
    reference(published("qwen2")).bfloat16().save_pretrained(tmp_path / "a", max_shard_size=50_000)
    back = convert(convert(tmp_path / "a", tmp_path / "b"), tmp_path / "c")
    assert len([*back.glob("*.safetensors")]) > 3
    assert_same_bits(back, tmp_path / "a")
    assert_logits(reference(back)(families.TOKENS).logits, reference(tmp_path / "a"))


@pytest.mark.host
def test_stock_megatron_loads_the_result(stock, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    job = Job(impl="local", steps=1, global_batch=2)
    shape = families.ROTARY | {"intermediate_size": job.ffn, "vocab_size": job.vocabulary}
    defaults = {"rms_norm_eps": 1e-5, "rope_theta": 1e4, "initializer_range": 0.1}
    (model := LlamaForCausalLM(LlamaConfig(**shape | defaults))).save_pretrained(tmp_path / "a")
    folder = convert(tmp_path / "a", tmp_path / "b") / "release"
    (loss,) = stock.call(workload.train, job.but(load=str(folder)))["loss"]
    assert loss == pytest.approx(model(job.tokens(0), labels=job.tokens(0)).loss.item(), abs=1e-4)


@pytest.fixture
def edited(tmp_path):
    def edit(family="llama", config=None, change=None):
        folder = shutil.copytree(published(family), tmp_path / "edited")
        settings = json.loads((folder / "config.json").read_text()) | (config or {})
        (folder / "config.json").write_text(json.dumps(settings))
        tensors = {name: x.clone() for name, x in tensors_in(folder).items()}
        save_file(change(tensors) if change else tensors, folder / "model.safetensors")
        return folder

    return edit


@pytest.mark.host
def test_files_as_the_hub_has_them(edited, tmp_path):
    def as_published(tensors):
        more = {
            "h.0.attn.bias": torch.ones(1),
            "lm_head.weight": tensors["transformer.wte.weight"] * 1,
        }
        return {name.removeprefix("transformer."): x for name, x in tensors.items()} | more

    back = convert(convert(edited("gpt2", None, as_published), tmp_path / "a"), tmp_path / "b")
    assert_same_bits(back, published("gpt2"))


NORM = "model.norm.weight"


@pytest.mark.host
@pytest.mark.newest
@pytest.mark.parametrize(
    ("family", "config", "change", "message"),
    [
        ("llama", {"model_type": "t5"}, None, "architecture 't5' is not supported"),
        ("llama", {"hidden_act": "relu"}, None, "sets hidden_act to 'relu'"),
        ("llama", {"mlp_bias": True}, None, "sets mlp_bias to True"),
        ("llama", {"hidden_size": "64"}, None, "hidden_size"),
        ("llama", {"quantization_config": {"bits": 4}}, None, "sets quantization_config"),
        ("qwen2", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, None, "'dynamic'"),
        ("qwen2", {"rope_parameters": families.YARN | {"ramp": 2}}, None, "rope_scaling.ramp"),
        ("llama", {"attention_multiplier": 0.5}, None, "sets attention_multiplier to 0.5"),
        ("mistral", {"layer_types": ["full_attention"] * 2}, None, "sets layer_types"),
        ("deepseek_v3", {"scoring_func": "softmax"}, None, "sets scoring_func"),
        ("deepseek_v3", {"norm_topk_prob": False}, None, "sets norm_topk_prob"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, None, "sets swiglu_alpha"),
        ("qwen3_moe", {"num_experts": 0, "num_local_experts": 0}, None, "sets num_experts"),
        ("gpt2", {"scale_attn_weights": False}, None, "sets scale_attn_weights"),
        ("llama", None, lambda t: t.pop(NORM).dim() and t, f"lacks {NORM}"),
        ("llama", None, lambda t: t | {"score": torch.ones(1)}, "has no place for score"),
        ("llama", None, lambda t: t | {NORM: torch.ones(3)}, f"shape for {NORM} ([3], not [64])"),
        ("llama", None, lambda t: t | {NORM: t[NORM].char()}, f"{NORM} is torch.int8"),
        ("llama", {"tie_word_embeddings": True}, None, "lm_head.weight differs"),
    ],
)
def test_what_we_cannot_convert_is_named_and_nothing_is_left(
    edited, tmp_path, family, config, change, message
):
    assert message in command("convert", edited(family, config, change), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["edited"]


@pytest.mark.host
@pytest.mark.newest
def test_a_destination_is_replaced_only_when_asked(tmp_path):
    out = convert(published("gpt2"), tmp_path / "out")
    assert "pass --overwrite" in command("convert", published("llama"), out)
    assert "holds the source" in command("convert", out, out, "--overwrite")
    (tmp_path / "config.json").write_text('{"lr": 3}')
    assert "holds no model" in command("convert", published("llama"), tmp_path, "--overwrite")
    assert "no config.json" in command("convert", "/no/such", out, "--overwrite")
    assert_same_bits(convert(out, tmp_path / "kept"), published("gpt2"))
    convert(published("llama"), out, "--overwrite")
    assert_same_bits(convert(out, tmp_path / "new"), published("llama"))


class Payload:
    def __reduce__(self):
        return pytest.fail, ("the checkpoint ran code",)


@pytest.mark.host
@pytest.mark.newest
def test_a_checkpoints_pickles_run_no_code_and_damage_is_named(tmp_path):
    folder = shutil.copytree(converted("gpt2"), tmp_path / "copy") / "release"
    common = torch.load(folder / "common.pt", weights_only=False)
    torch.save(common | {"more": Payload()}, folder / "common.pt")
    assert_same_bits(convert(folder, tmp_path / "out"), published("gpt2"))
    (folder / "__0_0.distcp").write_bytes(b"")
    assert "word_embeddings.weight in" in command("convert", folder, tmp_path / "b")
    (folder / ".metadata").write_bytes(pickle.dumps(Payload()))
    assert "is damaged" in command("convert", folder, tmp_path / "c")


@pytest.mark.host
@pytest.mark.newest
def test_overwriting_replaces_the_model_and_keeps_the_users_files(tmp_path, notices):
    out = convert(converted("gpt2"), tmp_path / "out")
    mine = {"notes.md": "mine", "checkpoint-500/model.safetensors": "mine too"}
    write_files(out, mine | {"model-00002-of-00009.safetensors": "stale"})
    convert(published("llama"), out, "--overwrite")
    assert {name: (out / name).read_text() for name in mine} == mine
    assert not [*out.glob("*.safetensors"), *out.glob("config.json")]
    assert "notes.md" in notices()[-2]
    assert_same_bits(convert(out, tmp_path / "back"), published("llama"))

    write_files(out, {"iter_0000003/common.pt": "trained"})
    assert "never replaces those" in command("convert", published("gpt2"), out, "--overwrite")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["back", "out"]


@pytest.mark.host
@pytest.mark.newest
def test_of_one_file_and_shards_we_read_what_transformers_does(tmp_path):
    model, both = reference(published("llama")), tmp_path / "both"
    model.model.norm.weight.data += 1
    model.save_pretrained(both, max_shard_size=50_000)
    shutil.copy(published("llama") / "model.safetensors", both)
    assert_logits(our_logits(convert(both, tmp_path / "ours")), reference(both))
