"""Continue a prompt with a checkpoint's model, or with an adapter and its base."""

import argparse
import contextlib
import logging
import sys
import warnings
from pathlib import Path

from megatron_npu import exec_adaptation
from megatron_npu.log import is_first_rank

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
    add = parser.add_argument
    add("checkpoint", type=Path, help="a checkpoint, a Hugging Face folder or an adapter")
    add("--prompt", required=True, help="the text to continue")
    add("--chat", action="store_true", help="put the prompt in the chat template, as a user's turn")
    add("--do-sample", action="store_true", help="sample tokens, in place of greedy decoding")
    for name, (kind, help) in _SETTINGS.items():
        add(f"--{name.replace('_', '-')}", type=kind, default=argparse.SUPPRESS, help=help)
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="the precision to compute in (default: the checkpoint's, and float32 on the CPU)",
    )
    for parallelism in ("tensor", "pipeline"):
        add(
            f"--{parallelism}-model-parallel-size",
            type=int,
            default=1,
            metavar="N",
            help=f"under torchrun, the number of {parallelism}-parallel ranks (default: 1)",
        )
    add("--tokenizer-name-or-path", help="a tokenizer to use in place of the checkpoint's")
    add("--trust-remote-code", action="store_true", help="run the code that a tokenizer ships")


def run(args: argparse.Namespace) -> int:
    """Print the continuation as it comes, on the first rank. Nothing else goes to stdout."""
    settings = {name: getattr(args, name) for name in _SETTINGS if hasattr(args, name)}
    settings["do_sample"] = args.do_sample
    output = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # Megatron prints its warnings
        _hide_advice_for_developers()
        exec_adaptation()
        from megatron_npu.generation.single_prompt import continue_prompt

        pieces = continue_prompt(
            args.checkpoint,
            args.prompt,
            chat=args.chat,
            settings=settings,
            dtype=args.dtype,
            tensor_model_parallel_size=args.tensor_model_parallel_size,
            pipeline_model_parallel_size=args.pipeline_model_parallel_size,
            tokenizer_name_or_path=args.tokenizer_name_or_path,
            trust_remote_code=args.trust_remote_code,
        )
        for piece in pieces:
            if is_first_rank():
                print(piece, end="", file=output, flush=True)
    if is_first_rank():
        print(flush=True)
    return 0


def _hide_advice_for_developers() -> None:
    """Megatron and PyTorch warn of deprecated calls, which this command's user cannot change."""
    warnings.filterwarnings("ignore", module=r"(megatron|torch)\.")
    logging.getLogger("megatron").setLevel(logging.ERROR)
