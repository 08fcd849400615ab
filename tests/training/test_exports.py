"""What shaped the data or the model reaches the export, and every adapter can be used."""

import json
import shutil
from argparse import Namespace

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from megatron_npu.checkpoints.formats import digest
from megatron_npu.checkpoints.formats.torch_dist import TRACKER, Reader
from megatron_npu.checkpoints.model import StoredModel
from megatron_npu.data import provenance
from megatron_npu.data.tokenizer import TokenizerChoice
from tests.checkpoints.families import (
    assert_logits,
    command,
    convert,
    converted,
    our_logits,
    published,
)
from tests.data import corpus
from tests.skips import needs_training, release_in
from tests.support import forked
from tests.training.runs import RUN, observe, under_each_script
from tests.training.scripts import SMALL, STYLES, data_flags, logged
from tests.training.test_converted_models import with_peft
from tests.training.test_model_settings import QWEN3

pytestmark = [needs_training, pytest.mark.host]

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def train(pool, flags, save, script=None):
    outcome = observe(pool, f"{flags} --save {save} --save-interval 99", script=script)
    assert outcome.logged()
    return save


@under_each_script
def test_a_chat_template_and_its_end_travel_through_two_stages(pretrainers, tmp_path, script):
    (tmp_path / "chatml.jinja").write_text(CHATML)
    how = f"--chat-template {tmp_path}/chatml.jinja --tokenizer-kwargs eos_token <|im_end|>"
    corpus.preprocess(
        tmp_path, corpus.json_lines(corpus.conversations(4)), f"--is-instruction-dataset {how}"
    )
    (tmp_path / "blend.txt").write_text(f"{tmp_path}/out/p")
    (tmp_path / "splits.json").write_text(json.dumps({"train": f"{tmp_path}/out/p"}))
    named = [
        Namespace(data_path=[f"{tmp_path}/out/p"]),
        Namespace(data_args_path=tmp_path / "blend.txt"),
        Namespace(per_split_data_args_path=tmp_path / "splits.json"),
    ]
    assert {json.loads(provenance.of_run(args, {}))["chat_template"] for args in named} == {CHATML}
    chats = f"--data-path {tmp_path}/out/p --is-instruction-dataset --seq-length 96"
    first = train(
        pretrainers,
        f"{chats} --load {converted('qwen3')} --use-checkpoint-args",
        tmp_path / "a",
        script,
    )
    shutil.rmtree(tmp_path / "out")
    flags = f"{data_flags()} --load {first} --finetune --use-checkpoint-args"
    second = train(pretrainers, flags, tmp_path / "b", script)

    exported, end = convert(second, tmp_path / "exported"), len(corpus.tokenizer())
    tokenizer = AutoTokenizer.from_pretrained(exported)
    assert (tokenizer.chat_template, tokenizer.eos_token_id) == (CHATML, end)
    assert GenerationConfig.from_pretrained(exported).eos_token_id == [2, end]
    stored = StoredModel(second)  # as `generate` asks
    assert stored.eos_token_ids(stored.load_tokenizer(TokenizerChoice())) == [2, end]


def test_an_end_of_text_that_only_training_names_travels_too(pretrainers, tmp_path):
    flags = f"{data_flags()} --load {converted('qwen3')} --use-checkpoint-args"
    flags += " --tokenizer-kwargs eos_token <user>"
    exported = convert(train(pretrainers, flags, tmp_path / "a"), tmp_path / "b")
    assert GenerationConfig.from_pretrained(exported).eos_token_id == [2, 3]


def test_the_published_context_and_configs_survive_a_run_with_its_own_flags(pretrainers, tmp_path):
    assert "--max-position-embeddings 32" in QWEN3
    saved = train(
        pretrainers, f"{data_flags()} --load {converted('qwen3')} {QWEN3}", tmp_path / "a"
    )
    exported = convert(saved, tmp_path / "b")
    for name in ("config.json", "generation_config.json"):
        assert json.loads((exported / name).read_text()) == json.loads(
            (published("qwen3") / name).read_text()
        )


def test_data_of_another_vocabulary_is_told(pretrainers, tmp_path):
    corpus.preprocess(tmp_path, corpus.json_lines({"text": x} for x in corpus.sentences(20)))
    beside = tmp_path / "out/p_text_document.provenance.json"
    beside.write_text(json.dumps(json.loads(beside.read_text()) | {"vocabulary": "other"}))
    flags = f"--data-path {tmp_path}/out/p_text_document --load {converted('qwen3')}"
    flags += " --use-checkpoint-args"
    assert "preprocessed with another vocabulary" in observe(pretrainers, flags).notices
    beside.write_text("[1")
    assert f"{beside} is damaged" in observe(pretrainers, flags).error


def lora(family, targets):
    base = f"--load {converted(family)} --use-checkpoint-args"
    return f"{data_flags()} {base} --lora-target-modules {targets} --lora-r 4 --train-iters 2"


def test_an_adapter_is_not_applied_to_the_base_that_it_was_merged_into(pretrainers, tmp_path):
    adapter = train(pretrainers, lora("qwen3", "linear_fc1"), tmp_path / "adapter")
    merged = convert(convert(adapter, tmp_path / "hf", "--merge"), tmp_path / "merged")
    flags = f"{data_flags()} --load {merged} --use-checkpoint-args --lora-load {adapter}"
    assert (
        "trained on other weights"
        in observe(pretrainers, f"{flags} --train-iters 3 --no-load-optim").error
    )
    settings = json.loads((adapter / "adapter.json").read_text())
    (adapter / "adapter.json").write_text(json.dumps(settings | {"base": str(merged)}))
    assert "trained on other weights" in command("convert", adapter, tmp_path / "twice", "--merge")


GROUPED = "--moe-grouped-gemm" if release_in(since="0.16") else ""  # which earlier demands bf16
ADAPTERS = {
    "only experts": ("mixtral", "linear_fc1 linear_fc2", "--expert-model-parallel-size 2"),
    "only experts, distributed": (
        "mixtral",
        "linear_fc1 linear_fc2",
        f"--expert-model-parallel-size 2 --use-distributed-optimizer {GROUPED}",
    ),
    "torch, tensor": (
        "llama",
        "linear_qkv linear_proj linear_fc1",
        "--ckpt-format torch --tensor-model-parallel-size 2",
    ),
    "torch, pipeline": (
        "llama",
        "linear_qkv linear_fc2",
        "--ckpt-format torch --pipeline-model-parallel-size 2",
    ),
    "torch, experts": (
        "mixtral",
        "linear_qkv linear_fc1 linear_fc2",
        f"--ckpt-format torch --expert-model-parallel-size 2 {GROUPED}",
    ),
}


@pytest.mark.parametrize("case", ADAPTERS)
@pytest.mark.variations("torch, experts", "only experts", "torch, pipeline")
def test_the_adapter_is_saved_resumed_and_exported(pretrainers, tmp_path, case):
    family, targets, layout = ADAPTERS[case]
    flags, saved = f"{lora(family, targets)} {layout}", tmp_path / "adapter"
    whole = observe(pretrainers, f"{flags} --train-iters 3 --save {saved} --save-interval 2")
    resumed = observe(pretrainers, f"{flags} --train-iters 3 --lora-load {saved} --ckpt-step 2")
    assert resumed.grad_norms == pytest.approx(whole.grad_norms[2:], rel=1e-5)
    logits = our_logits(saved)
    assert abs(logits - our_logits(converted(family))).max() > 0.1
    assert_logits(logits, with_peft(published(family), convert(saved, tmp_path / "peft")))
    # The next step's loss, from the merged model and from the adapter as Megatron loads it.
    merged = convert(convert(saved, tmp_path / "hf", "--merge"), tmp_path / "merged")
    start = f"{data_flags()} --use-checkpoint-args --load {merged}"
    again = observe(pretrainers, f"{flags} --lora-load {saved} --finetune --train-iters 1")
    assert observe(pretrainers, start).logged() == pytest.approx(again.logged(), abs=1e-4)


def test_an_adapter_restarts_under_high_availability(tmp_path):
    flags = lora("qwen3", "linear_qkv").replace("--load", "--pretrained-checkpoint")
    flags += f" --enable-high-availability --load {tmp_path} --save {tmp_path} --save-interval 1"

    def steps(more):
        return list(
            logged(
                forked("-m", "megatron_npu.pretrain_gpt", *f"{RUN} {flags} {more}".split(), ranks=2)
            )
        )

    assert steps("--exit-interval 1") == [1]
    if release_in(since="0.17"):  # where --use-checkpoint-args needs no --load
        flags = flags.replace(f"--load {tmp_path}", "")
    assert steps("") == [2]


def test_an_adapter_and_its_base_may_each_be_named_by_one_iteration(pretrainers, tmp_path):
    common, base, adapter = f"{data_flags()} --use-checkpoint-args", tmp_path / "b", tmp_path / "a"
    every_step = "--save-interval 1 --train-iters 2"
    observe(pretrainers, f"{common} --load {converted('qwen3')} --save {base} {every_step}")
    lora = f"{common} --lora-target-modules linear_qkv {every_step}"
    first_iteration = f"--pretrained-checkpoint {base}/iter_0000001"
    whole = observe(pretrainers, f"{lora} {first_iteration} --load {adapter} --save {adapter}")
    assert json.loads((adapter / "adapter.json").read_text())["base"].endswith("iter_0000001")
    resume = f"{lora} --load {base}/iter_0000001 --lora-load {adapter}"
    assert observe(pretrainers, f"{resume}/iter_0000001").grad_norms == whole.grad_norms[1:]
    (adapter / TRACKER).unlink()
    assert "has no tracker" in observe(pretrainers, resume).error


@pytest.mark.parametrize("flags", ["--use-torch-fsdp2", "--ckpt-format torch"])
@pytest.mark.variations("--ckpt-format torch")
def test_other_formats_keep_their_tokenizer_and_miss_their_tracker(pretrainers, tmp_path, flags):
    base = shutil.copytree(converted("qwen3"), tmp_path / "base")
    flags = f"{data_flags()} --pretrained-checkpoint {base} --use-checkpoint-args {flags}"
    run = train(pretrainers, f"{flags} --load {tmp_path}/run", tmp_path / "run")
    repacked = convert(run, tmp_path / "repacked")
    (run / TRACKER).unlink()
    again = observe(pretrainers, f"{flags} --load {run} --save {run} --save-interval 1")
    assert "holds iterations but no tracker" in again.error
    shutil.rmtree(base)
    assert (convert(repacked, tmp_path / "exported") / "tokenizer.json").exists()


def test_evaluating_a_checkpoint_that_is_not_there_is_refused(pretrainers, tmp_path):
    flags = f"{data_flags()} {QWEN3} --load {tmp_path}/typo --skip-train"
    assert "would evaluate random weights" in observe(pretrainers, flags).error


def test_a_diverged_adapter_is_named_at_its_export(pretrainers, tmp_path, notices):
    flags = f"{data_flags()} --load {converted('qwen3')} --use-checkpoint-args --lr inf"
    adapter = train(pretrainers, f"{flags} --lora-target-modules linear_qkv", tmp_path / "a")
    convert(adapter, tmp_path / "peft")
    assert "NaN or infinite" in "".join(notices())


def test_the_digest_of_a_large_model_samples_every_kind_of_weight(monkeypatch):
    monkeypatch.setattr(digest, "_BUDGET", 16 * 4)

    def digest_with(changed):
        keys = [f"layers.{n}.{kind}.weight" for n in range(8) for kind in ("qkv", "fc1")]
        values = {key: torch.full((4,), n + 0.5 * (changed in key)) for n, key in enumerate(keys)}
        return digest.digest_of([digest.Part(key, 16, x.clone) for key, x in values.items()])

    assert len({digest_with("nothing"), digest_with("qkv"), digest_with("layers.4.")}) == 3
    assert digest_with("fc1") != digest_with("nothing") == digest_with("layers.1.")


@pytest.mark.releases(since="0.15", reason="has sinks")
def test_the_sinks_of_all_tensor_ranks_are_joined(pretrainers, tmp_path):
    flags = f"{data_flags()} {STYLES['llama']} --softmax-type learnable --save-interval 99"
    flags += " --tensor-model-parallel-size 2 --train-iters 1 --eval-iters 0"
    for kind in ("torch", "torch_dist"):
        observe(pretrainers, f"{flags} --ckpt-format {kind} --save {tmp_path / kind}", SMALL)
    joined, saved = Reader(convert(tmp_path / "torch", tmp_path / "b")), tmp_path / "torch_dist"
    key = "decoder.layers.self_attention.core_attention.softmax_offset"
    assert torch.equal(joined.read(key), Reader(saved).read(key))


@pytest.mark.releases(since="0.19", reason="builds the family")
def test_an_export_that_could_not_join_the_ranks_is_refused_at_the_start(pretrainers, tmp_path):
    flags = f"{data_flags()} --load {published('qwen3_next')} --ckpt-format torch --save-interval 1"
    flags += f" --save {tmp_path}/run"
    assert "gated delta nets" in observe(pretrainers, f"{flags} --enable-mg2hf-convert").error
    assert observe(pretrainers, flags).logged()
    assert "gated delta nets" in command("convert", tmp_path / "run", tmp_path / "joined")


@pytest.mark.parametrize("base", [published, converted])
@pytest.mark.variations("converted")
def test_a_run_exports_its_adapter_from_the_torch_format(pretrainers, tmp_path, base):
    flags = f"{data_flags()} --pretrained-checkpoint {base('llama')} --use-checkpoint-args"
    flags += " --lora-target-modules linear_qkv --ckpt-format torch --enable-mg2hf-convert"
    logits = our_logits(train(pretrainers, f"{flags} --train-iters 2 --load {tmp_path}", tmp_path))
    assert abs(logits - our_logits(published("llama"))).max() > 0.01
    assert_logits(logits, with_peft(published("llama"), tmp_path / "mg2hf_iteration2"))
