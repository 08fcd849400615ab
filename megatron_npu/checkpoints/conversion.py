"""Convert a model from one form on disk to another. The source's form decides which way.

A torch_dist checkpoint becomes a Hugging Face model, or a PEFT adapter if it holds LoRA weights.
Anything else becomes a torch_dist checkpoint, which Megatron loads under any parallel layout.
"""

import shutil
from pathlib import Path
from typing import Literal

from megatron_npu.checkpoints import destinations
from megatron_npu.checkpoints.failures import explaining_a_full_disk
from megatron_npu.checkpoints.formats.adapter import Adapter, read_adapter, root_of
from megatron_npu.checkpoints.formats.detection import format_of
from megatron_npu.checkpoints.formats.origin import TOKENIZER
from megatron_npu.checkpoints.formats.torch_dist import Reader, is_checkpoint, tracked
from megatron_npu.checkpoints.huggingface.exporting import export_model
from megatron_npu.checkpoints.huggingface.importing import import_model
from megatron_npu.checkpoints.repacking import repack_files, repack_torch_dcp
from megatron_npu.data.tokenizer import TokenizerChoice
from megatron_npu.errors import CheckpointError, OptionError
from megatron_npu.files import scratch_beside

# The library that loads what was written.
Target = Literal["megatron", "transformers", "peft"]


def convert(
    source: str, destination: Path, *, merge: bool, overwrite: bool, tokenizer: TokenizerChoice
) -> Target:
    """Convert a folder, or a model on the Hub, and say which library loads the result.

    `merge` adds an adapter to its base, and writes a whole model. The destination appears only
    once it is complete, so a failure leaves what was there before.
    """
    adapter = read_adapter(source)
    inputs = [Path(source)]
    if adapter:
        inputs.append(Path(adapter.base))
    destinations.check(destination, inputs, overwrite)
    if merge and not adapter:
        raise OptionError(f"{Path(source)} is not a LoRA adapter, so there is nothing to --merge.")
    try:
        with explaining_a_full_disk(destination), destinations.writing(destination) as folder:
            if adapter or is_checkpoint(Path(source)):
                return _convert_checkpoint(Path(source), folder, adapter, merge, tokenizer)
            import_model(source, folder, tokenizer)
            return "megatron"
    except OSError as error:
        raise CheckpointError(f"Nothing was written to {destination}: {error}") from None


def export(source: Path, destination: Path, tokenizer: TokenizerChoice) -> None:
    """Write a checkpoint of any format for Hugging Face. The ranks' own files are joined first."""
    adapter = read_adapter(str(source))
    weights = Path(adapter.base) if adapter else tracked(source)
    with scratch_beside(destination) as scratch:
        if format_of(weights) in ("torch", "torch_dcp"):
            joined = scratch / "joined"
            convert(str(source), joined, merge=bool(adapter), overwrite=False, tokenizer=tokenizer)
            source = joined
        convert(str(source), destination, merge=False, overwrite=False, tokenizer=tokenizer)


def _convert_checkpoint(
    source: Path, folder: Path, adapter: Adapter | None, merge: bool, tokenizer: TokenizerChoice
) -> Target:
    iteration = tracked(source)
    base = Path(adapter.base) if adapter else iteration
    if format_of(iteration) == format_of(base) == "torch":
        if adapter and not merge:
            raise OptionError("An adapter in the torch format converts only with --merge.")
        repack_files(iteration, adapter, folder)
    elif not adapter and (reader := Reader(source)).is_torch_dcp:
        repack_torch_dcp(reader, folder)
    else:
        export_model(source, folder, merge, tokenizer)
        return "peft" if adapter and not merge else "transformers"
    if (own_tokenizer := root_of(source) / TOKENIZER).is_dir():
        shutil.copytree(own_tokenizer, folder / TOKENIZER)
    return "megatron"
