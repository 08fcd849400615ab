"""Continue prompts with a checkpoint's model, or with an adapter and its base."""

import argparse
import json
from pathlib import Path

from megatron_npu.cli import models
from megatron_npu.settings import options

# The settings of decoding that take a value. One that is not given keeps the library's default.
_SETTINGS = {
    "max_new_tokens": (int, "stop after this many tokens (default: 128)"),
    "num_beams": (int, "search with this many beams (default: 1)"),
    "temperature": (float, "with --do-sample, divide the logits by this (default: 1)"),
    "top_k": (int, "with --do-sample, keep the k likeliest tokens, or all for 0 (default: 50)"),
    "top_p": (float, "with --do-sample, keep the likeliest tokens up to this mass (default: 1)"),
    "seed": (int, "with --do-sample, the random seed"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    source, add = parser.add_mutually_exclusive_group(required=True), parser.add_argument
    source.add_argument("--prompt", help="the text to continue")
    source.add_argument(
        "--input",
        type=Path,
        metavar="FILE",
        help="a .txt file of prompts, or records with a prompt or messages. Prints JSON lines",
    )
    add("--chat", action="store_true", help="put the prompt in the chat template, as a user's turn")
    options.OPTIONS["enable_thinking"].add_flag(parser, None)
    add("--do-sample", action="store_true", help="sample tokens, in place of greedy decoding")
    for name, (kind, help) in _SETTINGS.items():
        add(f"--{name.replace('_', '-')}", type=kind, default=argparse.SUPPRESS, help=help)


def run(args: argparse.Namespace) -> int:
    """Print the text as it comes, on the first rank. Nothing else goes to stdout."""
    settings = {name: getattr(args, name) for name in _SETTINGS if hasattr(args, name)}
    settings["do_sample"] = args.do_sample
    with models.adapted() as write:
        from megatron_npu.features.decoding.search import Settings
        from megatron_npu.generation.prompts import ANSWER_KEY, read_prompts

        Settings(**settings)  # refuses bad input now, as loading the model takes long
        prompts = read_prompts(args.input) if args.input else []
        settings |= {"chat": args.chat, "enable_thinking": args.enable_thinking}
        with models.loaded(args) as generator:
            if args.input is None:
                for piece in generator.stream(args.prompt, **settings):
                    write(piece)
                write("\n")
            contents = [prompt.content for prompt in prompts]
            texts = generator.generate_many(contents, batch_size=args.batch_size, **settings)
            for prompt, text in zip(prompts, texts, strict=True):
                line = json.dumps(
                    prompt.record | {ANSWER_KEY: text}, ensure_ascii=False, default=str
                )
                write(line + "\n")
    return 0
