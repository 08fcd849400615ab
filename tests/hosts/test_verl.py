"""verl's SFT trainer on Megatron-Bridge and the emulator, against Transformers."""

import functools
import json
import re
import shutil
from pathlib import Path

import pytest

from tests.data import corpus
from tests.hosts import harness
from tests.hosts.harness import ANSWERS, QUESTIONS, published
from tests.skips import needs_emulator, needs_hosts

pytestmark = [needs_hosts, needs_emulator, pytest.mark.exhaustive]

FLASH = "+engine.override_transformer_config.use_flash_attn=True"  # as verl's NPU scripts have it
TRAINER = "-m", "verl.trainer.sft_trainer"
COMMON = f"""engine=megatron optim=megatron data.train_files=chat.parquet data.train_batch_size=8
    data.max_token_len_per_gpu=64 data.num_workers=0 trainer.logger=[console]
    trainer.total_epochs={harness.STEPS} trainer.default_local_dir=out
    optim.lr={harness.RATE} optim.weight_decay=0 optim.betas=[0.9,0.95]"""


def run(folder, family, flags="", ranks=1, program=TRAINER):
    """Return the loss and the gradient norm that verl logs at each step."""
    pairs = zip(QUESTIONS, ANSWERS, strict=True)
    records = [{"messages": harness.messages(*pair)} for pair in pairs]
    (folder / "chat.parquet").write_bytes(corpus.parquet(records))
    torchrun = f"torchrun --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port PORT"
    words = f"model.path={published(family)}", *f"{COMMON} {flags}".split()
    output = harness.launch(*torchrun.split(), *program, *words, cwd=folder)
    assert "Could not import mindspeed" not in output
    losses, norms = (
        re.findall(rf"train/{name}:([\d.]+)", output) for name in ("loss", "grad_norm")
    )
    return [(float(loss), float(norm)) for loss, norm in zip(losses, norms, strict=True)]


def samples():
    encode = functools.partial(corpus.tokenizer().encode, add_special_tokens=False)
    return [
        (encode(f"<s><user>{question}</s>\n<assistant>"), encode(f"{answer}</s>\n"))
        for question, answer in zip(QUESTIONS, ANSWERS, strict=True)
    ]


def fine_tune(model):
    return harness.train(model, functools.partial(harness.token_mean_loss, samples=samples()))


@pytest.mark.parametrize(
    ("family", "flags", "ranks"),
    [
        pytest.param("qwen3", FLASH, 1, id="one rank"),
        pytest.param("qwen3", "engine.context_parallel_size=2", 2, id="packed CP"),
    ],
)
def test_the_sft_trainer_follows_transformers(tmp_path, family, flags, ranks):
    history = run(tmp_path, family, flags, ranks)
    harness.assert_same_history(history, fine_tune(harness.load(published(family))))


def test_the_rl_loop_offloads_exports_and_reloads_between_steps(tmp_path):
    model = published("qwen3_moe")
    (tmp_path / "rollout").mkdir()
    shutil.copy(model / "config.json", tmp_path / "rollout")
    flags = "engine.expert_model_parallel_size=2"
    history = run(tmp_path, "qwen3_moe", flags, 2, [Path(__file__).with_name("verl_loop.py")])

    start, trained = harness.load(model), harness.load(model)
    harness.assert_same_history(history, fine_tune(trained))
    harness.assert_same_training(harness.load(tmp_path / "rollout"), trained, start, samples())
    held, offloaded = json.loads((tmp_path / "memory.json").read_text())
    assert held - offloaded > 2 * 4 * start.num_parameters() / 2  # at least its half of the moments
