"""Tokenize text or conversations into Megatron's .bin and .idx files."""

import argparse
from pathlib import Path

from megatron_npu.cli.values import positive
from megatron_npu.data.preprocessing.settings import PreprocessingSettings
from megatron_npu.settings import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--input",
        nargs="+",
        type=Path,
        required=True,
        metavar="FILE",
        help="the corpus: .jsonl, .json, .parquet or .txt files, also as .gz, .bz2, .xz or .zst",
    )
    add("--output-prefix", required=True, help="the start of the output files' paths")
    add(
        "--tokenizer-name-or-path",
        required=True,
        help="the tokenizer: a folder, or a name on the Hugging Face Hub",
    )
    add("--json-keys", nargs="+", metavar="KEY", help="the fields to tokenize (default: text)")
    add("--append-eod", action="store_true", help="end each document with the tokenizer's EOS")
    add("--workers", type=positive, default=1, help="processes that tokenize (default: 1)")
    add("--is-instruction-dataset", action="store_true", help="the records are conversations")
    add(
        "--chat-template",
        type=Path,
        metavar="FILE",
        help="a Jinja chat template to use in place of the tokenizer's",
    )
    add("--trust-remote-code", action="store_true", help="run the code that a tokenizer ships")
    for name in ("tokenizer_kwargs", "tokenizer_not_use_fast"):
        options.OPTIONS[name].add_flag(parser, options.default(name))


def run(args: argparse.Namespace) -> int:
    from megatron_npu.data.preprocessing.pipeline import preprocess

    settings = PreprocessingSettings(
        inputs=args.input,
        output_prefix=args.output_prefix,
        tokenizer_name_or_path=args.tokenizer_name_or_path,
        tokenizer_kwargs=args.tokenizer_kwargs,
        tokenizer_not_use_fast=args.tokenizer_not_use_fast,
        trust_remote_code=args.trust_remote_code,
        json_keys=args.json_keys,
        append_eod=args.append_eod,
        is_instruction_dataset=args.is_instruction_dataset,
        chat_template=args.chat_template,
        workers=args.workers,
    )
    more_flags = " --is-instruction-dataset" if settings.is_instruction_dataset else ""
    for dataset in preprocess(settings):
        print(
            f"{dataset.documents} documents, {dataset.tokens} tokens. "
            f"Train with --data-path {dataset.data_path}{more_flags}"
        )
    return 0
