"""Compute the loss of a checkpoint, or of an adapter with its base, on whole held-out files."""

import argparse
import json
import math

from megatron_npu.cli import models, preprocess
from megatron_npu.cli.values import positive
from megatron_npu.data.preprocessing.settings import EncodingSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    preprocess.add_encoding_arguments(parser)
    parser.add_argument(
        "--seq-length",
        type=positive,
        help="cut longer records into pieces of this length (default: the model's context)",
    )


def run(args: argparse.Namespace) -> int:
    """Print one JSON object, on the first rank."""
    settings = EncodingSettings(**preprocess.encoding_of(args))
    with models.adapted() as write:
        from megatron_npu.data.preprocessing import encoders
        from megatron_npu.generation.evaluation import evaluate

        encoders.check(settings)
        with models.loaded(args) as generator:
            loss, tokens = evaluate(generator, settings, args.batch_size, args.seq_length)
            perplexity = math.exp(min(loss, 700))
            write(json.dumps({"loss": loss, "perplexity": perplexity, "tokens": tokens}) + "\n")
    return 0
