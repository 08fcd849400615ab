"""One new file adds a model family, and that family's dense and MoE layers may mix."""

import json
import shutil
from pathlib import Path

import pytest

from megatron_npu.checkpoints.formats.torch_dist import Reader
from megatron_npu.checkpoints.huggingface import families
from megatron_npu.checkpoints.huggingface.configs import config_of
from megatron_npu.checkpoints.model import StoredModel
from tests.checkpoints.families import (
    SETTINGS,
    assert_logits,
    assert_same_bits,
    convert,
    our_logits,
    publish,
    reference,
)
from tests.harness.pretraining import run_pretrain
from tests.skips import needs_training
from tests.training.scripts import data_flags

BUILT_IN = ["llama", "qwen2", "qwen3", "qwen3_moe", "mixtral", "gemma", "bloom", "gpt2"]
ADDED = "mixed_qwen3_moe"
MIXED = SETTINGS["qwen3_moe"] | {"num_hidden_layers": 4, "mlp_only_layers": [0, 3]}


@pytest.fixture
def added_file(monkeypatch):
    """Has the effect of copying the file in added_family/ to the package's folder of families."""
    folder = Path(__file__).with_name("added_family")
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(folder)])


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return publish("qwen3_moe", MIXED, tmp_path_factory.mktemp("mixed"))


def relabelled(folder, destination, model_type):
    shutil.copytree(folder, destination)
    config = config_in(folder) | {"model_type": model_type}
    (destination / "config.json").write_text(json.dumps(config))
    return destination


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture
def converted(added_file, published, tmp_path):
    return convert(relabelled(published, tmp_path / "source", ADDED), tmp_path / "converted")


@pytest.mark.host
def test_a_new_family_is_tried_after_the_others(added_file):
    order = list(families.all_families())
    assert order[: len(BUILT_IN)] == BUILT_IN
    assert ADDED in order


def test_a_mixed_stack_gives_transformers_logits(ranks, published, converted):
    expected = reference(published)
    assert_logits(our_logits(converted), expected)
    assert_logits(ranks(2).call(our_logits, converted, 2), expected)


@pytest.mark.host
def test_a_mixed_stack_has_keys_per_layer_and_returns_the_same_bits(published, converted, tmp_path):
    shapes = Reader(converted).shapes
    assert shapes["decoder.layers.0.mlp.linear_fc2.weight"] == (64, 96)
    assert shapes["decoder.layers.1.mlp.experts.experts.linear_fc2.weight"] == (4, 64, 32)
    back = convert(converted, tmp_path / "back")
    assert_same_bits(back, published)
    assert config_in(back) == config_in(published) | {"model_type": ADDED}


@needs_training
@pytest.mark.parametrize(
    "layout",
    [
        "--pipeline-model-parallel-size 2",
        "--expert-model-parallel-size 2 --transformer-impl local",
    ],
)
def test_a_mixed_stack_that_megatron_saved_goes_back(
    pretrainers, published, converted, tmp_path, layout
):
    run = (
        "--use-checkpoint-args --seq-length 32 --micro-batch-size 2 --global-batch-size 4 "
        "--train-iters 1 --lr 0 --split 1,0,0 --log-interval 1 --eval-iters 0 --eval-interval 9 "
        "--num-workers 0 --save-interval 1"
    )
    flags = f"{data_flags()} {layout} --load {converted} --save {tmp_path}/saved"
    pretrainers.call(run_pretrain, flags, None, run)
    assert_same_bits(convert(tmp_path / "saved", tmp_path / "back"), published)


@pytest.mark.host
@pytest.mark.parametrize(("frequency", "dense"), [([0, 1, 1, 0], [0, 3]), (2, [1, 3])])
def test_a_mixed_stack_with_no_origin_finds_the_family(converted, frequency, dense):
    arguments = StoredModel(converted).arguments | {"moe_layer_freq": frequency}
    config = config_of(arguments, None)
    assert (config["model_type"], config["mlp_only_layers"]) == ("qwen3_moe", dense)
