"""Convert a Hugging Face model to a Megatron checkpoint or back, or repack one as torch_dist."""

import argparse
import signal
from pathlib import Path

from megatron_npu.backends import hide_torch_npu


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", help="a checkpoint, a Hugging Face folder, or a name on the Hub")
    add("destination", type=Path, help="the folder to write")
    add("--merge", action="store_true", help="merge a LoRA adapter into its base model")
    add("--overwrite", action="store_true", help="replace the model that the destination holds")
    add("--tokenizer-name-or-path", help="a tokenizer to use in place of the source's")
    add("--trust-remote-code", action="store_true", help="run the code that a tokenizer ships")


def run(args: argparse.Namespace) -> int:
    """Convert the model, and print what the user can do with the result."""
    hide_torch_npu()  # so that this also runs where CANN is not set up
    from megatron_npu.checkpoints.conversion import convert
    from megatron_npu.data.tokenizer import TokenizerChoice

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # to remove the partial folder
    target = convert(
        args.source,
        args.destination,
        merge=args.merge,
        overwrite=args.overwrite,
        tokenizer=TokenizerChoice(args.tokenizer_name_or_path, args.trust_remote_code),
    )
    advice = {
        "megatron": f"Train with --pretrained-checkpoint {args.destination} --use-checkpoint-args "
        "--load RUN --save RUN",
        "transformers": "Load it with AutoModelForCausalLM.from_pretrained.",
        "peft": "Load it with PeftModel.from_pretrained.",
    }
    print(f"Wrote {args.destination}. {advice[target]}")
    return 0
