"""NVIDIA's scripts for BERT, T5 and a vision-language model, unedited."""

import re
from pathlib import Path

import numpy
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
from megatron.core.models.vision.clip_vit_model import CLIPViTModel
from megatron.core.models.vision.vit_layer_specs import (
    get_vit_layer_with_transformer_engine_spec,
)
from torch.nn import functional

from megatron_npu.layers.norms import Norm
from tests.harness import workload
from tests.harness.job import Job
from tests.skips import CHECKOUT, needs_checkout
from tests.support import assert_close, forked

COMMON = (
    "--hidden-size 64 --num-attention-heads 4 --micro-batch-size 2 --global-batch-size 8 "
    "--train-iters 6 --lr 3e-3 --lr-decay-style constant --split 90,5,5 --log-interval 1 "
    "--eval-iters 1 --eval-interval 100 --num-workers 0 --bf16"
)
TP = "--tensor-model-parallel-size 2"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{n}" for n in range(120))]


@pytest.fixture(scope="module")
def sentences(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("sentences"), numpy.random.default_rng(0)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    builder = IndexedDatasetBuilder(f"{folder}/text.bin", dtype=numpy.uint16)
    for _ in range(200):
        builder.add_document(torch.tensor(5 + random.random(48) ** 4 * 120).long(), [12] * 4)
    builder.finalize(f"{folder}/text.idx")
    return (
        f"--data-path {folder}/text --vocab-file {folder}/vocab.txt --max-position-embeddings 32 "
        "--tokenizer-type BertWordPieceCase"
    )


def losses_of(name, flags, ranks):
    (script,) = (x for x in Path(CHECKOUT).glob(f"**/{name}.py") if "tests" not in x.parts[-3:])
    result = forked("-m", "megatron_npu.run", script, *f"{COMMON} {flags}".split(), ranks=ranks)
    assert "on test set" in result.stdout
    return [float(loss) for loss in re.findall(r"\| lm loss: (\S+) ", result.stdout)]


@needs_checkout
@pytest.mark.parametrize("layout", ["", TP, "--pipeline-model-parallel-size 2", "--spec local"])
def test_bert_learns(sentences, layout):
    losses = losses_of("pretrain_bert", f"{sentences} --num-layers 2 --seq-length 32 {layout}", 2)
    assert losses[-1] < losses[0] - 0.3


@needs_checkout
@pytest.mark.parametrize("layout", ["", TP, "--transformer-impl local"])
def test_t5_learns(sentences, layout):
    flags = "--encoder-num-layers 2 --decoder-num-layers 2 --vocab-extra-ids 20"
    flags += " --encoder-seq-length 32 --decoder-seq-length 32 --train-iters 8"
    losses = losses_of("pretrain_t5", f"{sentences} {flags} {layout}", 2)
    assert losses[-1] < losses[0] - 0.3


@needs_checkout
@pytest.mark.parametrize("layout", ["", f"{TP} --sequence-parallel"])
def test_the_vision_language_model_trains(layout):
    flags = "--num-layers 2 --seq-length 17 --decoder-seq-length 48 --max-position-embeddings 48"
    flags += " --img-h 56 --img-w 56 --patch-dim 14 --mock-data --tokenizer-type NullTokenizer"
    flags += " --vocab-size 8191 --train-iters 2 --global-batch-size 4 --ckpt-format torch"
    losses = losses_of("pretrain_vlm", f"{flags} {layout}", 2)
    assert losses == pytest.approx([numpy.log(8192)] * 2, rel=0.05)


def test_berts_local_spec_builds_our_norms_and_attention():
    layer = bert_layer_local_spec.submodules
    assert layer.input_layernorm is layer.pre_mlp_layernorm is Norm
    assert layer.self_attention.submodules.core_attention.__module__.startswith("megatron_npu")


def test_clips_first_norm_is_a_layer_norm_with_the_configs_epsilon(model_parallel):
    config = workload.make_config(Job(style="gpt2", layers=1, config={"layernorm_epsilon": 0.1}))
    model = CLIPViTModel(config, get_vit_layer_with_transformer_engine_spec(), img_h=28, img_w=28)
    x = torch.randn(5, 2, 64)
    assert_close(model.ln_pre(x.cuda()), functional.layer_norm(x.double(), (64,), eps=0.1))
