"""`enable_mg2hf_convert`: export the last checkpoint to Hugging Face's format as the run ends."""

from argparse import Namespace
from pathlib import Path

from megatron_npu.checkpoints.conversion import export
from megatron_npu.checkpoints.formats import origin
from megatron_npu.checkpoints.formats.torch_dist import is_tracked, iteration_of, tracked
from megatron_npu.checkpoints.huggingface.configs import config_of
from megatron_npu.checkpoints.joining import obstacle_in
from megatron_npu.data.tokenizer import TokenizerChoice
from megatron_npu.errors import OptionError
from megatron_npu.log import notice
from megatron_npu.settings import architecture
from megatron_npu.settings.options import get


def check(args: Namespace) -> None:
    """Refuse a run whose export would fail, before it has trained."""
    if not get(args, "enable_mg2hf_convert"):
        if get(args, "hf_save_dir"):
            notice("--hf-save-dir has no effect without --enable-mg2hf-convert.")
        return
    if not args.save:
        raise OptionError(
            "--enable-mg2hf-convert exports the run's checkpoint, so it needs --save."
        )
    if args.ckpt_format != "torch_dist" and (obstacle := obstacle_in(vars(args))):
        raise OptionError(
            f"--enable-mg2hf-convert exports a model with {obstacle} only from torch_dist "
            "checkpoints. Pass --ckpt-format torch_dist, without FSDP."
        )
    vocabulary = args.valid_vocab_size or get(args, "padded_vocab_size") or 1
    model = architecture.saved_in(vars(args)) | {"valid_vocab_size": vocabulary}
    config_of(model, origin.read_record(vars(args)).get("config"))


def run(args: Namespace) -> None:
    """Export on the first rank. The others need not wait, so no collective can time out."""
    if not (get(args, "enable_mg2hf_convert") and args.rank == 0):
        return
    saved = Path(args.save)
    if not is_tracked(saved):
        notice(f"Nothing is exported, since {saved} holds no checkpoint.")
        return
    destination = Path(args.hf_save_dir or saved, f"mg2hf_iteration{iteration_of(tracked(saved))}")
    if destination.exists():
        notice(f"{destination} exists, and stays as it is.")
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    export(saved, destination, TokenizerChoice(None, bool(get(args, "trust_remote_code"))))
    notice(f"Exported the model to {destination}.")
