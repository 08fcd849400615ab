"""Tokenize text or conversations into Megatron's .bin and .idx files."""

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import Any

from megatron_npu.cli.values import positive
from megatron_npu.data.preprocessing.settings import EncodingSettings, PreprocessingSettings
from megatron_npu.settings import options


def add_encoding_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags that say how files become tokens."""
    add = parser.add_argument
    add(
        "--input",
        dest="inputs",
        nargs="+",
        type=Path,
        required=True,
        metavar="FILE",
        help="the corpus: .jsonl, .json, .parquet, .csv, .tsv or .txt files, also as .gz, .bz2, "
        ".xz or .zst",
    )
    add("--json-keys", nargs="+", metavar="KEY", help="the fields to tokenize (default: text)")
    add("--append-eod", action="store_true", help="end each document with the tokenizer's EOS")
    add("--is-instruction-dataset", action="store_true", help="the records are conversations")
    for name in ("chat_template", "map_keys", "enable_thinking", "skip_bad_records"):
        options.OPTIONS[name].add_flag(parser, options.default(name))


def encoding_of(args: argparse.Namespace) -> dict[str, Any]:
    """Return the values of those flags."""
    return {field.name: getattr(args, field.name) for field in dataclasses.fields(EncodingSettings)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_encoding_arguments(parser)
    add = parser.add_argument
    add("--output-prefix", required=True, help="the start of the output files' paths")
    add(
        "--tokenizer-name-or-path",
        required=True,
        help="the tokenizer: a folder, or a name on the Hugging Face Hub",
    )
    add("--workers", type=positive, default=1, help="processes that tokenize (default: 1)")
    add("--trust-remote-code", action="store_true", help="run the code that a tokenizer ships")
    for name in ("tokenizer_kwargs", "tokenizer_not_use_fast"):
        options.OPTIONS[name].add_flag(parser, options.default(name))


def run(args: argparse.Namespace) -> int:
    from megatron_npu.data.preprocessing.pipeline import preprocess

    settings = PreprocessingSettings(
        **encoding_of(args),
        output_prefix=args.output_prefix,
        tokenizer_name_or_path=args.tokenizer_name_or_path,
        tokenizer_kwargs=args.tokenizer_kwargs,
        tokenizer_not_use_fast=args.tokenizer_not_use_fast,
        trust_remote_code=args.trust_remote_code,
        workers=args.workers,
    )
    more_flags = " --is-instruction-dataset" if settings.is_instruction_dataset else ""
    encoding = sys.stdout.encoding or "utf-8"
    for dataset in preprocess(settings):
        print(dataset.summary.encode(encoding, "backslashreplace").decode(encoding))
        print(
            f"{dataset.documents} documents, {dataset.tokens} tokens. "
            f"Train with --data-path {dataset.data_path}{more_flags}"
        )
    return 0
