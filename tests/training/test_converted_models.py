"""Converted models through Megatron's own command line and loop."""

import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F

from megatron_npu.checkpoints.formats.torch_dist import Reader
from megatron_npu.errors import MegatronNpuError
from tests.checkpoints.families import (
    FIRST,
    assert_logits,
    command,
    convert,
    converted,
    our_logits,
    published,
    reference,
)
from tests.data import corpus
from tests.data.test_pretrain import observed
from tests.harness.pretraining import printed_and_weights, run_pretrain
from tests.skips import needs_training
from tests.training.scripts import STYLES, data_flags

pytestmark = needs_training
RUN = (
    "--seq-length 32 --micro-batch-size 2 --global-batch-size 4 --train-iters 4 --lr 1e-2 "
    "--lr-decay-style constant --split 1,0,0 --log-interval 1 --eval-iters 0 --eval-interval 9 "
    "--num-workers 0 --use-checkpoint-args"
)
TP = "--tensor-model-parallel-size 2 --sequence-parallel"
PP = "--pipeline-model-parallel-size 2"
LORA = "--lora-target-modules linear_qkv linear_proj linear_fc1 linear_fc2 --lora-r 8"


def first_step(flags):
    printed, tokenizer, passes = observed(f"{flags} --train-iters 1", RUN)
    batches = [[batch[key].tolist() for key in ("tokens", "labels")] for batch, _ in passes]
    return re.findall(r"lm loss: (\S+)", printed), batches, tokenizer.tokenize("the cat")


@pytest.mark.parametrize("family", FIRST)
def test_with_no_flag_of_the_architecture_the_loss_is_transformers(pretrainers, tmp_path, family):
    layout = PP if family in ("qwen2", "mixtral") else TP
    flags = f"{data_flags()} --load {converted(family)} {layout} --save {tmp_path}/saved"
    (loss,), batches, ids = pretrainers.call_all(first_step, f"{flags} --save-interval 1")[-1]
    tokens, labels = (torch.tensor(each).flatten(0, 1) for each in zip(*batches, strict=True))
    expected = F.cross_entropy(reference(published(family))(tokens).logits.mT, labels)
    assert float(loss) == pytest.approx(expected.item(), abs=1e-4)
    assert ids == corpus.tokenizer()("the cat").input_ids
    # What it then saved, in shards and with a padded vocabulary, goes back.
    back = convert(tmp_path / "saved", tmp_path / "back")
    assert_logits(our_logits(tmp_path / "saved"), reference(back))
    assert (back / "tokenizer.json").exists()


def train(pool, flags):
    return pool.call_all(run_pretrain, f"{data_flags()} {flags}", None, RUN)[-1][0]


@pytest.mark.host
@pytest.mark.parametrize(
    ("flags", "outcome"),
    [
        (STYLES["llama"], "llama"),
        ("", "gpt2"),
        (f"{STYLES['llama']} --post-norm", "post_norm=True"),
    ],
    ids=["llama", "gpt2", "none"],
)
def test_a_model_trained_from_scratch_finds_its_family(pretrainers, tmp_path, flags, outcome):
    flags = f"{data_flags()} {flags} --norm-epsilon 0.02 --padded-vocab-size 331 --train-iters 1"
    pretrainers.call(run_pretrain, f"{flags} --save {tmp_path}/a --save-interval 1")
    if not (message := command("convert", tmp_path / "a", tmp_path / "b")).startswith("Wrote"):
        assert f"The nearest, llama, lacks {outcome}" in message
        return
    assert json.loads((tmp_path / "b/config.json").read_text())["model_type"] == outcome
    assert_logits(our_logits(tmp_path / "a"), reference(tmp_path / "b"))


def after_step_2(steps):
    return *steps[3], steps[4][1]  # after a resume, some releases log the mean of both losses


def test_our_options_come_back_from_a_checkpoint(pretrainers, tmp_path):
    ours = (
        "--post-norm --embed-layernorm --embedding-multiplier-scale 2 --output-multiplier-scale 3 "
        "--geglu --add-dense-bias --skip-bias-add --disable-bias-linear --qk-layernorm "
        "--normalization RMSNorm --add-rmsnorm-offset --sliding-window 5 --norm-epsilon 0.1"
    )
    flags = (
        f"{data_flags()} {ours} --eval-iters 0 --split 1,0,0 --save {tmp_path} --save-interval 2"
    )
    whole, _ = pretrainers.call_all(run_pretrain, flags)[-1]
    resumed = train(pretrainers, f"--load {tmp_path} --ckpt-step 2 --vocab-size 255")
    assert after_step_2(resumed) == after_step_2(whole)


def with_peft(base, adapter):
    from peft import PeftModel

    return PeftModel.from_pretrained(reference(base), adapter)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
@pytest.mark.variations("gpt2")
def test_an_adapter_resumes_reshards_and_exports(pretrainers, tmp_path, family):
    base, saved = converted(family), tmp_path / "adapter"
    targets = "--lora-target-modules linear_qkv linear_fc1" if "moe" in family else ""
    flags = f"--load {base} {LORA} {targets} --save {saved} --save-interval 2 {TP}"
    whole = train(pretrainers, flags)
    assert all("lora_" in key for key in Reader(saved).shapes)
    resume = f"--load {base} --lora-load {saved}" if family == "gpt2" else f"--load {saved}"
    resumed = train(pretrainers, f"{resume} --ckpt-step 2 --no-load-rng {PP}")
    assert after_step_2(resumed) == pytest.approx(after_step_2(whole), abs=1.1e-3)

    logits = our_logits(saved)
    assert abs(logits - our_logits(base)).max() > 0.1
    assert_logits(logits, reference(convert(saved, tmp_path / "merged", "--merge")))
    assert_logits(logits, with_peft(published(family), convert(saved, tmp_path / "peft")))


@pytest.mark.host
def test_an_adapter_keeps_to_its_iteration_of_the_base_and_to_its_tokenizer(pretrainers, tmp_path):
    first, base = shutil.copytree(converted("qwen3"), tmp_path / "first"), tmp_path / "base"
    train(pretrainers, f"--load {first} --save {base} --save-interval 2")
    shutil.rmtree(first)
    flags = f"--load {base} --ckpt-step 2 {LORA} --lr 0 --save {tmp_path}/adapter --save-interval 9"
    train(pretrainers, flags)
    assert (our_logits(tmp_path / "adapter") == our_logits(base / "iter_0000002")).all()
    exported = convert(tmp_path / "adapter", tmp_path / "peft")
    config = json.loads((exported / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], (exported / "tokenizer.json").exists()) == (
        None,
        True,
    )


def refusals(*runs):
    messages = []
    for flags in runs:
        with pytest.raises(MegatronNpuError) as caught:
            printed_and_weights(f"{flags} --save-interval 9")
        messages.append(str(caught.value))
    return messages


@pytest.mark.host
def test_runs_that_would_lose_a_model_are_refused(pretrainers, tmp_path):
    base = converted("llama")
    settings = {
        "base": str(base),
        "base_fingerprint": "other",
        "lora_target_modules": ["dense"],
        "lora_r": 4,
        "lora_alpha": 1,
    }
    (tmp_path / "adapter.json").write_text(json.dumps({"version": 1, **settings}))
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("2")
    (tmp_path / "iter_0000002").mkdir()
    cases = {
        f"{LORA} --load {base} --save {base}": "already holds checkpoints",
        f"{LORA} --save {tmp_path}/new": "needs a base model",
        f"--lora-load {tmp_path} --lora-r 2": "has lora_r=4, and not 2",
        f"--lora-load {tmp_path} --load {base}": "trained on other weights",
        f"--lora-load {base}": "has no adapter.json",
        f"--save {tmp_path}": "is for an adapter",
    }
    for message, expected in zip(pretrainers.call(refusals, *cases), cases.values(), strict=True):
        assert expected in message
