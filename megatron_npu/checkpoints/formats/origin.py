"""What a checkpoint keeps of the Hugging Face model that it came from.

With its tokenizer and its configs, an export returns the published files, also after training.
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_npu.checkpoints.formats.adapter import root_of
from megatron_npu.errors import CheckpointError

TOKENIZER = "tokenizer"  # a folder beside the iterations
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "tokenizer.model")
ARGUMENT, _VERSION = "huggingface_origin", 1


def record(
    name: str,
    config: Mapping[str, Any],
    generation: Mapping[str, Any] | None,
    absent_copies: Sequence[str] = (),
    is_multimodal: bool = False,
) -> str:
    """Return the value of `ARGUMENT` for a model's name, config and generation config.

    `absent_copies` are the copies of a tensor that its family may store, and its files did not.
    Of a model that `is_multimodal`, `config` is that of the text model.
    The value is JSON text, so that any release of Megatron can save it among its arguments.
    """
    fields = {"version": _VERSION, "name": name, "config": config, "generation": generation}
    optional = {"absent_copies": absent_copies, "is_multimodal": is_multimodal}
    return json.dumps(fields | {key: value for key, value in optional.items() if value})


def read_record(args: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `record` stored, or an empty dict for a model that was trained from scratch."""
    found = json.loads(args.get(ARGUMENT) or "{}")
    if found.get("version", _VERSION) > _VERSION:
        raise CheckpointError("A newer megatron_npu converted this checkpoint. Upgrade.")
    return found


def tokenizer_of(checkpoint: Path, args: Mapping[str, Any]) -> argparse.Namespace | None:
    """Return the flags that load the checkpoint's Hugging Face tokenizer, if it has one.

    The copy beside the checkpoint is preferred to the one that the run loaded, which may be gone.
    """
    folder = root_of(checkpoint).absolute() / TOKENIZER
    if args.get("tokenizer_type") == "HuggingFaceTokenizer":
        named = Path(args["tokenizer_model"])
        is_gone = named.is_absolute() and not named.exists()
        is_copied = (named.name == TOKENIZER or is_gone) and folder.is_dir()
        kept = ("tokenizer_kwargs", "tokenizer_not_use_fast", "vocab_extra_ids")
        flags = {name: args[name] for name in kept if args.get(name)}
        name = str(folder) if is_copied else args["tokenizer_model"]
        return argparse.Namespace(tokenizer_name_or_path=name, **flags)
    if not folder.is_dir() and any((checkpoint / name).is_file() for name in TOKENIZER_FILES):
        folder = checkpoint.absolute()  # of a Hugging Face model that was not converted
    return argparse.Namespace(tokenizer_name_or_path=str(folder)) if folder.is_dir() else None
