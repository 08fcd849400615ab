"""What a checkpoint keeps of the Hugging Face model that it came from."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_npu.checkpoints.formats.adapter import root_of
from megatron_npu.errors import CheckpointError

TOKENIZER = "tokenizer"  # a folder beside the iterations
ARGUMENT, _VERSION = "huggingface_origin", 1


def record(name: str, config: Any, generation: Any) -> str:
    """As text, so that any release can save it among its arguments."""
    return json.dumps(
        {"version": _VERSION, "name": name, "config": config, "generation": generation}
    )


def read_record(args: Mapping[str, Any]) -> dict[str, Any]:
    found = json.loads(args.get(ARGUMENT) or "{}")
    if found.get("version", _VERSION) > _VERSION:
        raise CheckpointError("A newer megatron_npu converted this checkpoint. Upgrade.")
    return found


def tokenizer_of(checkpoint: Path, args: Mapping[str, Any]) -> argparse.Namespace | None:
    """The flags that load the checkpoint's Hugging Face tokenizer, if it has one."""
    folder = root_of(checkpoint).absolute() / TOKENIZER
    if args.get("tokenizer_type") == "HuggingFaceTokenizer":
        is_copied = Path(args["tokenizer_model"]).name == TOKENIZER and folder.is_dir()
        kept = ("tokenizer_kwargs", "tokenizer_not_use_fast", "vocab_extra_ids")
        flags = {name: args[name] for name in kept if args.get(name)}
        name = str(folder) if is_copied else args["tokenizer_model"]
        return argparse.Namespace(tokenizer_name_or_path=name, **flags)
    return argparse.Namespace(tokenizer_name_or_path=str(folder)) if folder.is_dir() else None
