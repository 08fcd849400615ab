"""Train a small GPT on bytes of text, then print a sample."""

import argparse
import json
from pathlib import Path

from megatron_npu import exec_adaptation
from megatron_npu.diagnostics.demo.inputs import check_run, read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=300, help="training steps (default: 300)")
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="text to learn (default: Python's own manual)"
    )
    parser.add_argument("--json", action="store_true", help="end with the results as a JSON line")


def run(args: argparse.Namespace) -> int:
    check_run(args.steps)
    text = read_text(args.text)
    adaptation = exec_adaptation()
    from megatron_npu.diagnostics.demo.training import train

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
