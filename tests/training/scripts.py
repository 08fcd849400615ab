"""Run pretraining scripts under torchrun, and read Megatron's log."""

import functools
import re
import tempfile

import numpy
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from tests.harness.launch import torchrun
from tests.support import forked, run

SMALL = (
    "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 32 "
    "--max-position-embeddings 32 --micro-batch-size 2 --global-batch-size 4 --train-iters 4 "
    "--lr 1e-2 --lr-decay-style constant --tokenizer-type NullTokenizer "
    "--vocab-size 255 --split 90,5,5 --log-interval 1 --eval-iters 1 --eval-interval 100 "
    "--num-workers 0"
)
STYLES = {
    "gpt2": "",
    "llama": "--normalization RMSNorm --swiglu --position-embedding-type rope --rotary-base 5e5 "
    "--group-query-attention --num-query-groups 2 --disable-bias-linear "
    "--untie-embeddings-and-output-weights",
}
OURS = ("-m", "megatron_npu.pretrain_gpt")


@functools.cache
def _corpus():
    """Skewed random tokens, so that a few steps lower the loss."""
    folder, random = tempfile.TemporaryDirectory(prefix="corpus"), numpy.random.default_rng(0)
    builder = IndexedDatasetBuilder(f"{folder.name}/text.bin", dtype=numpy.uint16)
    for length in random.integers(10, 80, size=200).tolist():
        tokens = torch.tensor(random.random(length) ** 4 * 250).long()
        tokens[-2:] = torch.tensor([254, 255])  # one of them is NullTokenizer's end of document
        builder.add_document(tokens, [length])
    builder.finalize(f"{folder.name}/text.idx")
    return folder


def data_flags():
    return f"--data-path {_corpus().name}/text"


def pretrain(flags, script=OURS, ranks=1, **settings):
    """Under real torchrun, from a cold start."""
    return run(*torchrun(ranks), *script, *f"{SMALL} {data_flags()} {flags}".split(), **settings)


def pretrain_forked(flags, script=OURS, ranks=1, **settings):
    words = f"{SMALL} {data_flags()} {flags}".split()
    return forked(*script, *words, ranks=ranks, **settings)


def logged(result):
    """Each iteration's loss and gradient norm, as printed."""
    pattern = r"iteration +(\d+)/.*lm loss: (\S+) .*grad norm: (\S+) "
    return {
        int(i): (float(loss), float(norm)) for i, loss, norm in re.findall(pattern, result.stdout)
    }


def assert_learns(result):
    steps = logged(result)
    assert list(steps) == [1, 2, 3, 4]
    assert steps[4][0] < steps[1][0] - 0.1
    assert "on test set" in result.stdout
