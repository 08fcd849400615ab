"""Continue a prompt with a checkpoint's model, or with an adapter and its base."""

import argparse
import contextlib
import sys
from pathlib import Path

from megatron_npu import exec_adaptation
from megatron_npu.log import is_first_rank

# The settings of decoding that take a value. One that is not given keeps the library's default.
_SETTINGS = {
    "max_new_tokens": int,
    "num_beams": int,
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "seed": int,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path)
    add("--prompt", required=True)
    add("--chat", action="store_true", help="put the prompt in the chat template, as a user's turn")
    add("--do-sample", action="store_true", help="sample, where the default takes the likeliest")
    for name, kind in _SETTINGS.items():
        add(f"--{name.replace('_', '-')}", type=kind, default=argparse.SUPPRESS)
    add("--dtype", choices=("float32", "bfloat16", "float16"))
    add("--tensor-model-parallel-size", type=int, default=1, help="under torchrun")
    add("--pipeline-model-parallel-size", type=int, default=1, help="under torchrun")
    add("--tokenizer-name-or-path", help="in place of the checkpoint's own")
    add("--trust-remote-code", action="store_true", help="run the code that a tokenizer ships")


def run(args: argparse.Namespace) -> int:
    """Print the continuation as it comes, on the first rank. Nothing else goes to stdout."""
    settings = {name: getattr(args, name) for name in _SETTINGS if hasattr(args, name)}
    settings["do_sample"] = args.do_sample
    output = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # Megatron prints its warnings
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
