"""NVIDIA's unedited pretrain_gpt.py with --use-legacy-models."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from tests.checkpoints.families import command, convert
from tests.features.fsdp.test_pretrain import assert_same_steps, refusal
from tests.harness import ranks as pools
from tests.legacy.support import FILE, LEGACY, SCRIPT, split, train, train_core
from tests.skips import needs_legacy
from tests.training.scripts import SMALL, STYLES, assert_learns, data_flags, logged, pretrain
from tests.training.test_checkpointing import rewind

pytestmark = needs_legacy
STOCK_CAN = "--normalization RMSNorm --position-embedding-type rope --swiglu"
MODELS = {
    "LayerNorm": "--num-layers 4",
    "RMSNorm, grouped": f"{STYLES['llama']} --num-layers 4",
}


@pytest.fixture(scope="module")
def alone():
    with contextlib.closing(pools.forked_ranks(1)) as pool:
        yield pool


@pytest.fixture(scope="module")
def one_rank(alone, tmp_path_factory):
    """For each model, a checkpoint and the run from its weights."""
    runs = {}
    for name, flags in MODELS.items():
        folder = tmp_path_factory.mktemp("legacy")
        train(alone, f"{flags} --save {folder} --save-interval 4")
        runs[name] = folder, train(alone, f"{flags} --load {folder} --finetune")
    return runs


def test_the_command_line_with_default_flags():
    flags = f"--use-legacy-models {STYLES['llama']} --bf16"
    result = pretrain(flags, ("-m", "megatron_npu.run", SCRIPT))
    assert_learns(result)
    assert (
        "implies --transformer-impl local and --ckpt-format torch" in result.stdout + result.stderr
    )


@pytest.mark.parametrize(
    "flags",
    [
        STOCK_CAN,
        "--normalization RMSNorm --untie-embeddings-and-output-weights --add-qkv-bias",
        f"{STOCK_CAN} --disable-bias-linear --num-experts 2 --moe-router-topk 1 "
        "--moe-router-load-balancing-type sinkhorn",
    ],
)
def test_losses_equal_stocks(alone, tmp_path, flags):
    without = "--no-masked-softmax-fusion --no-gradient-accumulation-fusion --no-rope-fusion"
    words = f"{SMALL} {data_flags()} {LEGACY} {flags} {without} --transformer-impl local "
    words += "--ckpt-format torch --distributed-backend gloo --no-save-rng"
    with contextlib.closing(pools.stock_ranks()) as stock:
        run = "tests.harness.stock_script:run"
        stock.call(run, SCRIPT, f"{words} --save {tmp_path} --save-interval 4".split())
        printed = stock.call(run, SCRIPT, f"{words} --load {tmp_path} --finetune".split())
    expected = logged(SimpleNamespace(stdout=printed))
    assert len(expected) == 4
    assert_same_steps(train(alone, f"{flags} --load {tmp_path} --finetune"), expected)
    if "rope" in flags:
        message = train(alone, f"{flags} --load {tmp_path} --finetune --rotary-base 5e5")
        assert "rotary_base=10000, whatever its flags said" in message


LAYOUTS = {
    "tp": ("--tensor-model-parallel-size 2 --sequence-parallel", {"tp": 2}),
    "pp": ("--pipeline-model-parallel-size 2", {"stages": [2, 2]}),
    "uneven": (
        "--pipeline-model-parallel-size 2 --num-layer-list 1,3 --recompute-granularity full "
        "--recompute-method uniform --recompute-num-layers 1",
        {"stages": [1, 3]},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("model", MODELS)
def test_two_ranks_train_as_one_and_convert_to_core(pretrainers, one_rank, tmp_path, model, layout):
    (folder, expected), (flags, how) = one_rank[model], LAYOUTS[layout]
    parts = split(folder, tmp_path / "parts", **how)
    assert_same_steps(train(pretrainers, f"{MODELS[model]} {flags} --load {parts}"), expected)

    core = convert(parts, tmp_path / "core")
    flags = f"{MODELS[model]} --load {core} --tensor-model-parallel-size 2"
    assert_same_steps(train_core(pretrainers, flags), expected)


def test_experts_over_two_ranks_resume_and_convert(pretrainers, tmp_path):
    model = f"{STYLES['llama']} --num-experts 4 --expert-model-parallel-size 2"
    flags = f"{model} --expert-interval 2 --moe-train-capacity-factor 4"
    whole = train(pretrainers, f"{flags} --save {tmp_path}/a --save-interval 2")
    rewind(tmp_path / "a", 2)
    assert train(pretrainers, f"{flags} --load {tmp_path}/a")[3] == whole[3]
    expected = train(pretrainers, f"{flags} --load {tmp_path}/a --finetune")
    flags = f"{model} --use-checkpoint-args --load {convert(tmp_path / 'a', tmp_path / 'core')}"
    assert_same_steps(train_core(pretrainers, flags), expected)


def test_lora_saves_only_adapters_and_resumes_and_merges(pretrainers, one_rank, tmp_path):
    folder, base_steps = one_rank[name := "RMSNorm, grouped"]
    model = f"{MODELS[name]} --tensor-model-parallel-size 2"
    base, adapter = split(folder, tmp_path / "base", tp=2), tmp_path / "adapter"
    flags = f"{model} --lora-target-modules query_key_value dense dense_h_to_4h --load {base}"
    steps = train(pretrainers, f"{flags} --save {adapter} --save-interval 2")
    assert steps[1][0] == pytest.approx(base_steps[1][0], abs=1e-4)
    state = torch.load(adapter / "iter_0000002/mp_rank_00" / FILE, "cpu", weights_only=False)
    encoder = state["model"]["language_model"].pop("encoder")
    assert {key.rpartition(".")[2] for key in encoder} == {"lora_A", "lora_B"}
    assert len(encoder) == 4 * 3 * 2
    assert "tensor" not in str(state["model"])

    rewind(adapter, 2)
    assert train(pretrainers, f"{model} --load {adapter}")[3] == steps[3]
    first = train(pretrainers, f"{model} --load {adapter} --finetune")[1]
    assert "only with --merge" in command("convert", adapter, tmp_path / "core")
    merged = train_core(
        pretrainers, f"{model} --load {convert(adapter, tmp_path / 'core', '--merge')}"
    )
    assert merged[1][0] == pytest.approx(first[0], abs=1e-4)
    assert abs(first[0] - base_steps[1][0]) > 1e-3


def test_what_legacy_layers_would_ignore_is_refused(alone):
    message = alone.call(refusal, "--use-legacy-models --qk-layernorm --post-norm")
    assert "Legacy models lack --post-norm, --qk-layernorm" in message
