"""Write one tiny example of each format that users store, with this version's own commands.

`expected.json` has, for each example, a launch line that goes on from it and the steps that this
version logs for that line. Paths are relative to the examples' folder.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

from tests.data import corpus
from tests.features.availability import faults
from tests.harness.forkserver import ROOT
from tests.skips import release_in
from tests.support import ADAPTATION, before_python_path, forked, write_files
from tests.training.scripts import logged

RECORDS = Path(__file__).with_name("records")
MEGATRON = "megatron-" + ".".join(ADAPTATION.megatron_version.split(".")[:2])
ARCHIVE, EXPECTED = "examples.tar.xz", "expected.json"
PLAN = "plan profile --json --devices 2 --memory 1GiB --global-batch-size 4 --top 1"

_TRAINING = (
    "--data-path dataset/chats --is-instruction-dataset --split 1,0,0 "
    "--calculate-per-token-loss --seq-length 64 --micro-batch-size 1 --global-batch-size 4 "
    "--train-iters 8 --lr 3e-2 --lr-decay-style cosine --log-interval 1 --eval-iters 0 "
    "--eval-interval 100 --num-workers 0"
)
_RUN = f"{_TRAINING} --use-checkpoint-args"
# Every step after the second is clipped, to a limit that the mean and the variance decide.
_CLIPPED = "--use-distributed-optimizer --adaptive-clip-grad-norm 0.9"
_FSDP = "--use-torch-fsdp2 --fsdp2-config-path config/fsdp2.yaml"
_LORA = "--lora-target-modules linear_qkv linear_fc2 --lora-r 2 --lora-alpha 5"
# Older releases take a checkpoint's arguments from --load alone, so this spells them out.
_RESCUED = (
    f"{_TRAINING} --enable-high-availability --pretrained-checkpoint converted --save rescued "
    "--save-interval 100 --adaptive-clip-grad-norm 0.9 --num-layers 2 --hidden-size 8 "
    "--ffn-hidden-size 16 --num-attention-heads 2 --max-position-embeddings 64 --swiglu "
    "--normalization RMSNorm --norm-epsilon 0.01 --position-embedding-type rope --rotary-base 300 "
    "--disable-bias-linear --untie-embeddings-and-output-weights --valid-vocab-size 322 "
    "--hidden-dropout 0 --attention-dropout 0 --tokenizer-type PretrainedFromHF "
    "--tokenizer-name-or-path converted/tokenizer"
)
_SAVED_AT = 4
# For each example that training saves: the line that does, and the one that resumes it.
_SAVES = {
    "checkpoint": (f"--load converted {_CLIPPED}", f"--load checkpoint {_CLIPPED}"),
    "fsdp": (f"--load converted {_FSDP}", f"--load fsdp {_FSDP}"),
    "adapter": (f"--load converted {_LORA}", "--load converted --lora-load adapter"),
}
_CONFIGS = {
    "model.json": '{"model_id": "gpt", "patch": {"optimization_level": 1, "sliding_window": 5, '
    '"output_multiplier_scale": 3, "adaptive_clip_grad_norm": {"clip_grad_ema_decay": 0.5}}}\n',
    "fsdp2.yaml": "sharding_size: 2\nsub_modules_to_wrap: ['decoder.layers.{*}']\n",
}
_MODEL = {
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 0.01,
    "rope_theta": 300.0,
    "tie_word_embeddings": False,
    "vocab_size": 322,
}


def _with_its_megatron(record):
    """A record is for the Megatron that it was made on, and the newest for later ones too."""
    minor = int(record.name.rpartition(".")[2])
    before = None if record == max(record.parent.iterdir()) else f"0.{minor + 1}"
    only = pytest.mark.releases(since=f"0.{minor}", before=before, reason="as recorded")
    return pytest.param(record, marks=only, id=f"{record.parent.name}, {record.name}")


# Gives a test the folder of each record, as `record`.
recorded = pytest.mark.parametrize(
    "record", [*map(_with_its_megatron, sorted(RECORDS.glob("*/*")))]
)


def train(folder, flags):
    """Return the loss and the gradient norm of each step, on two ranks."""
    result = forked("-m", "megatron_npu.pretrain_gpt", *flags.split(), ranks=2, cwd=folder)
    return {str(step): list(values) for step, values in logged(result).items()}


def command(folder, words, **how):
    return forked("-m", "megatron_npu", *words.split(), cwd=folder, **how).stdout


def pack(folder, record):
    """Into an archive, since checkpoints this small are mostly the pickled names of things."""

    def anonymous(member):
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    with tarfile.open(record / ARCHIVE, "w:xz") as archive:
        archive.add(folder, ".", filter=anonymous)


def unpack(record, folder):
    with tarfile.open(record / ARCHIVE) as archive:
        # Python has had filters since 3.11.4, and the archive is our own.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder


def write_examples(folder):
    published = _convert_a_model(folder)
    _preprocess_chats(folder)
    write_files(folder / "config", _CONFIGS)
    _profile(folder)
    lines = {
        "converted": f"{_RUN} --load converted",
        "config": f"{_RUN} --load converted --patch-config config/model.json",
    }
    unbroken = {}
    if release_in(since="0.13"):  # on 0.12, 3b2ed51 summed the gradient norm over both replicas
        unbroken["rescued"] = train(folder, f"{_RUN} --load converted {_CLIPPED}")
        _lose_a_rank(folder, _RESCUED)
        lines["rescued"] = _RESCUED
    for name, (first, resuming) in _SAVES.items():
        unbroken[name] = train(folder, f"{_RUN} {first}")
        saving = f"--save {name} --save-interval {_SAVED_AT} --exit-interval {_SAVED_AT}"
        train(folder, f"{_RUN} {first} {saving}")
        lines[name] = f"{_RUN} {resuming}"

    runs = {}
    for name, line in lines.items():
        copy = shutil.copytree(folder, folder.with_name(f"resumed-{name}"))
        runs[name] = {"flags": line, "steps": train(copy, line)}
    for name, steps in unbroken.items():
        assert runs[name]["steps"]["8"] == pytest.approx(steps["8"], abs=1.1e-3), name
    text = json.dumps({"runs": runs, "published": published}, indent=1)
    (folder / EXPECTED).write_text(text + "\n")


def _convert_a_model(folder):
    """Return the published model's two configs, which the checkpoint keeps."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    model, source = LlamaForCausalLM(LlamaConfig(**_MODEL)), folder / "tiny-llama"
    model.generation_config.eos_token_id = [2, 5]
    model.save_pretrained(source)
    corpus.tokenizer().save_pretrained(source)
    command(folder, f"convert {source.name} converted")
    names = "config.json", "generation_config.json"
    configs = {name: json.loads((source / name).read_text()) for name in names}
    shutil.rmtree(source)
    return configs


def _preprocess_chats(folder):
    source = folder / "chats.jsonl"
    source.write_text(corpus.json_lines(corpus.conversations(11)), encoding="utf-8")
    flags = "--is-instruction-dataset --tokenizer-name-or-path converted/tokenizer"
    command(folder, f"preprocess --input {source.name} --output-prefix dataset/chats {flags}")
    source.unlink()


def _profile(folder):
    quickly = "--prof-warmup-times 1 --prof-repeat-times 1 --prof-mbs-list 1"
    command(folder, f"profile --prof-path profile {quickly} {_RUN} --load converted", ranks=2)


def _lose_a_rank(folder, flags):
    """Rank 0 is killed, so only its partner leaves a rescue file."""
    fault = {"where": "backward", "step": _SAVED_AT + 1, "ranks": [0]}
    events = folder.with_name("events")
    events.mkdir()
    variables = {"FAULT_FOLDER": events, "FAULTS": json.dumps([fault])}
    variables["PYTHONPATH"] = before_python_path(ROOT)
    launcher = faults.forking_torchrun(ranks=2, restarts=0)
    forked(*launcher, faults.VICTIM, *flags.split(), cwd=folder, check=False, **variables)
    assert len(list(folder.glob("rescued/rescue/*/*.pt"))) == 1
