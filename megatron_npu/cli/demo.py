"""Train a small GPT on bytes of text, then print a sample."""

import argparse
import importlib
import json
import os
from pathlib import Path

from megatron_npu import exec_adaptation
from megatron_npu.errors import OptionError

MIN_BYTES, MAX_BYTES = 2048, 256 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=300, help="training steps (default: 300)")
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="text to learn (default: Python's own manual)"
    )
    parser.add_argument("--json", action="store_true", help="end with the results as a JSON line")


def read_text(path: Path | None) -> bytes:
    if path is None:
        topics = importlib.import_module("pydoc_data.topics").topics
        # The topics repeat each other, which would leak the held-out text into training.
        paragraphs = "\n\n".join(topics.values()).split("\n\n")
        return "\n\n".join(dict.fromkeys(paragraphs)).encode()
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.") from None
    if not MIN_BYTES <= len(text) <= MAX_BYTES:
        size = "too large" if len(text) > MAX_BYTES else "too small"
        raise OptionError(f"{path} is {size}. The demo takes 2 KiB to 256 MiB of text.")
    return text


def run(args: argparse.Namespace) -> int:
    if args.steps < 1:
        raise OptionError(f"--steps must be at least 1, not {args.steps}.")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise OptionError("The demo trains on one device. Run it without torchrun.")
    text = read_text(args.text)
    adaptation = exec_adaptation()
    from megatron_npu.diagnostics.demo_training import train

    device = "an emulated NPU" if adaptation.emulated else f"the {adaptation.backend} backend"
    print(
        f"Training on {len(text):,} bytes with Megatron {adaptation.megatron_version}, on {device}."
    )
    result = train(text, args.steps)
    # The emulator's speed says nothing about any device.
    speed = None if adaptation.emulated else round(result.tokens_per_second)
    print(f"\n{result.sample}\n")
    print(
        f"Loss in nats per byte: {result.first_loss:.2f} at first, {result.last_loss:.2f} at last, "
        f"{result.held_out_loss:.2f} on held-out text."
        + (f" {speed:,} tokens per second." if speed else "")
    )
    if args.json:
        summary = {
            "backend": adaptation.backend,
            "emulated": adaptation.emulated,
            "first_loss": result.first_loss,
            "last_loss": result.last_loss,
            "held_out_loss": result.held_out_loss,
            "tokens_per_second": speed,
        }
        print(json.dumps(summary))
    return 0
