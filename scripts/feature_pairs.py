"""Find out which pairs of features are accepted, by validating a command line for each."""

import argparse
import contextlib
import copy
import io
import itertools
import os
import sys
from types import SimpleNamespace
from unittest import mock

from megatron_npu import MegatronNpuError, backends, exec_adaptation
from megatron_npu.backends import npu

_MODEL = (
    "--num-layers 8 --hidden-size 64 --num-attention-heads 8 --seq-length 64 --micro-batch-size 1 "
    "--max-position-embeddings 64 --position-embedding-type rope --disable-bias-linear --lr 1e-3 "
    "--train-iters 8 --eval-iters 0 --eval-interval 8 --save run --save-interval 8 "
    "--data-path corpus --split 1,0,0 --tokenizer-type NullTokenizer --vocab-size 255"
)
_STAGES = "--pipeline-model-parallel-size 2"
FEATURES = {
    "Tensor and sequence parallelism": "--tensor-model-parallel-size 2 --sequence-parallel",
    "Pipeline parallelism": _STAGES,
    "Virtual pipeline stages": f"{_STAGES} --num-layers-per-virtual-pipeline-stage 2",
    "Uneven stages, `--num-layer-list`": f"{_STAGES} --num-layer-list 5,3",
    "Context parallelism": "--context-parallel-size 2",
    "Expert parallelism": "--num-experts 4 --expert-model-parallel-size 2",
    "Distributed optimizer": "--use-distributed-optimizer",
    "FSDP2": "--use-torch-fsdp2",
    "FSDP1": "--use-fsdp1 param_dtype=fp32",
    "High availability": "--enable-high-availability",
    "LoRA": "--lora-target-modules linear_qkv",
    "Conversations of variable length": "--is-instruction-dataset --variable-seq-lengths",
    "Multi-token prediction": "--mtp-num-layers 1",
    "fp16": "--fp16",
}


def accepted_pairs() -> set[tuple[str, str]]:
    """Return the pairs, in the order of FEATURES, that pass validation for 32 NPUs."""
    exec_adaptation()
    from megatron.training import arguments

    with (
        mock.patch.dict(os.environ, WORLD_SIZE="32"),
        mock.patch.object(backends, "activate", lambda: SimpleNamespace(name="npu")),
        mock.patch.object(npu, "splits_inner_dimension", lambda: True),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        parsers = []
        with mock.patch.object(sys, "argv", ["pretrain.py", *_MODEL.split()]):
            model = arguments.parse_args(lambda parser: parsers.append(parser) or parser)

        def refusal(*names: str) -> Exception | None:
            flags = " ".join(FEATURES[name] for name in names).split()
            args: argparse.Namespace = parsers[0].parse_args(flags, copy.deepcopy(model))
            try:
                arguments.core_transformer_config_from_args(arguments.validate_args(args))
            except (MegatronNpuError, AssertionError, ValueError) as error:
                return error
            return None

        for name in FEATURES:
            if error := refusal(name):
                raise RuntimeError(f"The flags for {name} are refused on their own.") from error
        return {pair for pair in itertools.combinations(FEATURES, 2) if not refusal(*pair)}
