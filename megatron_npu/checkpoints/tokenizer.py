"""The tokenizer's files, which travel with a checkpoint."""

import filecmp
import shutil
from argparse import Namespace
from pathlib import Path

from megatron_npu.checkpoints.formats import origin
from megatron_npu.checkpoints.formats.torch_dist import is_checkpoint
from megatron_npu.checkpoints.huggingface.reader import holds_model
from megatron_npu.data.tokenizer import load_tokenizer
from megatron_npu.errors import OptionError
from megatron_npu.files import atomic_folder, files_in
from megatron_npu.log import is_first_rank
from megatron_npu.settings.options import get


def carry_tokenizer(args: Namespace) -> None:
    """Copy the tokenizer that a loaded checkpoint holds to --save, so that it travels on."""
    source = Path(get(args, "tokenizer_name_or_path") or "")
    destination = Path(args.save or "", origin.TOKENIZER)
    is_a_models = source.name and holds_model(source)
    if is_a_models and args.save and is_first_rank() and not destination.exists():
        with atomic_folder(destination) as copy:
            load_tokenizer(args).save_pretrained(copy)
    if not (source.name == origin.TOKENIZER and is_checkpoint(source.parent) and args.save):
        return
    names = files_in(source)
    missing = [name for name in names if not (destination / name).exists()]
    for name in set(names) - set(missing):
        if not filecmp.cmp(source / name, destination / name, shallow=False):
            raise OptionError(
                f"{destination / name} is not that of this run's tokenizer, {source}, and an "
                f"export would take it. Move {destination} away, or name another --save."
            )
    if missing and is_first_rank():
        with atomic_folder(destination) as copy:
            shutil.copytree(source, copy, dirs_exist_ok=True)
