"""Convert a torch_dist checkpoint to a Hugging Face model, and anything else to torch_dist."""

import argparse
import signal
from pathlib import Path
from typing import Any

from megatron_npu.backends import hide_torch_npu
from megatron_npu.errors import CheckpointError, OptionError
from megatron_npu.files import atomic_folder

_MARKS_OF_A_MODEL = ("config.json", "adapter_config.json", "latest_checkpointed_iteration.txt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", help="a checkpoint, a Hugging Face folder, or a name on the Hub")
    add("destination", type=Path, help="a new folder")
    add("--merge", action="store_true", help="add an adapter to its base, and write a whole model")
    add("--overwrite", action="store_true", help="replace the model that the destination holds")
    add("--tokenizer-name-or-path", help="in place of the source's own")
    add("--trust-remote-code", action="store_true", help="run the code that a tokenizer ships")


def run(args: argparse.Namespace) -> int:
    hide_torch_npu()  # so that this also runs where CANN is not set up
    from megatron_npu.checkpoints.formats.adapter import read_adapter

    source, adapter = Path(args.source), read_adapter(args.source)
    _check_destination(args, [source, *([Path(adapter.base)] if adapter else [])])
    if args.merge and not adapter:
        raise OptionError(f"{source} is no adapter, so there is nothing to --merge.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # to remove the partial folder
    try:
        with atomic_folder(args.destination) as folder:
            advice = _convert(args, folder, adapter)
    except OSError as error:
        raise CheckpointError(f"Nothing was written to {args.destination}: {error}") from None
    print(f"Wrote {args.destination}. {advice}")
    return 0


def _convert(args: argparse.Namespace, folder: Path, adapter: Any) -> str:
    """Return what the user can do next."""
    from megatron_npu.checkpoints.formats.torch_dist import Reader, is_checkpoint, tracked
    from megatron_npu.checkpoints.formats.torch_file import holds_files
    from megatron_npu.checkpoints.repacking import repack_files, repack_torch_dcp

    source = Path(args.source)
    if not (adapter or is_checkpoint(source)):
        from megatron_npu.checkpoints.huggingface.importing import import_model

        import_model(args.source, folder, args)
    elif holds_files(tracked(source)):
        if adapter and not args.merge:
            raise OptionError("An adapter in the torch format converts only with --merge.")
        repack_files(tracked(source), adapter, folder)
    elif (reader := Reader(source)).is_torch_dcp:
        repack_torch_dcp(reader, folder)
    else:
        from megatron_npu.checkpoints.huggingface.exporting import export_model

        export_model(source, folder, args)
        return "PEFT loads it." if adapter and not args.merge else "Transformers loads it."
    return f"Train with --load {args.destination} --use-checkpoint-args"


def _check_destination(args: argparse.Namespace, inputs: list[Path]) -> None:
    path = args.destination
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not args.overwrite:
        raise OptionError(f"{path} exists. Choose another destination, or pass --overwrite.")
    if any(source.resolve().is_relative_to(path.resolve()) for source in inputs):
        raise OptionError(f"{path} holds the source. Choose another destination.")
    if not any((path / name).is_file() for name in _MARKS_OF_A_MODEL):
        raise OptionError(f"{path} holds no model, so --overwrite leaves it. Remove it yourself.")
