"""Where a run's weights come from: the one place that decides it, and that sets `args.load`.

Megatron itself resumes from --load, or else takes the weights of --pretrained-checkpoint. It reads
only the format that the run saves, and knows nothing of adapters or of Hugging Face's folders. In
those cases we take the folder away from it, and load the weights ourselves once the model is built.
"""

import enum
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

from megatron_npu.checkpoints.formats.adapter import Adapter, read_adapter
from megatron_npu.checkpoints.formats.detection import format_of
from megatron_npu.checkpoints.formats.torch_dist import (
    TRACKER,
    how_to_track,
    is_checkpoint,
    is_tracked,
    iteration_of,
    read_metadata,
    tracked,
)
from megatron_npu.checkpoints.formats.torch_file import Files
from megatron_npu.checkpoints.huggingface.reader import holds_model, open_weights
from megatron_npu.errors import CheckpointError, OptionError, UnsupportedError
from megatron_npu.log import notice
from megatron_npu.settings.options import get
from megatron_npu.settings.options.option import flag_of
from megatron_npu.settings.resolve import is_sharded, uses_megatrons_fsdp

HUGGING_FACE = "huggingface"


class Kind(enum.Enum):
    RANDOM = "random weights"
    RESUME = "the whole state of a run"
    WEIGHTS_ONLY = "weights, with a new optimizer"
    ADAPTER = "a frozen base, and adapters that are new or that Megatron resumes from --load"


@dataclass(frozen=True)
class Source:
    kind: Kind = Kind.RANDOM
    folder: Path | None = None  # of one iteration; for an adapter, its base's
    format: str | None = None
    is_ours_to_load: bool = False  # otherwise Megatron loads it
    base_fingerprint: str = ""  # for an adapter


@dataclass(frozen=True)
class Lora:
    """What LoRA knows: the adapter that the flags name, and the folder of --lora-load."""

    adapter: Adapter | None
    folder: str | None


@dataclass(frozen=True)
class Candidates:
    """What the features add to Megatron's --load, --pretrained-checkpoint and --finetune."""

    resume_from: str | None = None  # in the place of --load
    lora: Lora | None = None  # if the run trains adapters
    wants_only_weights: bool = False  # even of a checkpoint that could be resumed


def settle(args: Namespace, candidates: Candidates) -> Source:
    """Choose the source, and leave in `args` only what Megatron is to load."""
    args.load = candidates.resume_from or args.load
    _refuse_to_save_into_a_model(args.save)
    if not candidates.lora:  # a base needs no tracker, and its adapter is located later
        locate(args)
    _refuse_what_cannot_load(args, candidates)
    if (folder := _hugging_face_folder(args)) and not candidates.lora:
        return _take_over(Source(Kind.WEIGHTS_ONLY, folder, HUGGING_FACE), args, candidates)
    source = _megatrons_choice(args, candidates)
    if _is_foreign(source, args, candidates):
        return _take_over(source, args, candidates)
    if candidates.lora:
        return _base_and_adapter(args, candidates.lora)
    if source.kind is Kind.RESUME and source.format == "torch_dcp":
        _do_without_what_is_not_saved(args, source)
    return source


def locate(args: Namespace) -> None:
    """Turn the name of one iteration's folder into that of its run, and a --ckpt-step.

    Megatron looks for a tracker in the folder that it is given, and without one it starts from
    random weights. This also refuses a tracker that makes no sense.
    """
    name = (
        "load" if is_tracked(args.load) or _is_an_iteration(args.load) else "pretrained_checkpoint"
    )
    if not (given := get(args, name)):
        return
    folder = Path(given).absolute()
    if _is_an_iteration(given) and is_tracked(str(folder.parent)):
        latest, step = tracked(folder.parent), iteration_of(folder)
        if args.ckpt_step and args.ckpt_step != step:
            raise OptionError(f"--ckpt-step {args.ckpt_step} contradicts {given}. Leave it out.")
        if folder == latest or (step and latest.name != "release"):
            setattr(args, name, str(folder.parent))
            args.ckpt_step = None if folder == latest else step
    elif is_tracked(given) and not (named := tracked(folder, args.ckpt_step)).exists():
        may_be_elsewhere = get(args, "non_persistent_ckpt_type") or get(args, "no_shared_storage")
        if not may_be_elsewhere:
            remedy = "Correct --ckpt-step." if args.ckpt_step else how_to_track(folder)
            raise CheckpointError(f"{named} does not exist. {remedy}")


def _is_an_iteration(folder: str | None) -> bool:
    return bool(folder) and format_of(Path(str(folder))) is not None


def _refuse_what_cannot_load(args: Namespace, candidates: Candidates) -> None:
    if not candidates.lora:
        _refuse_a_lone_iteration(args.load)
    has_fsdp = is_sharded(args) or uses_megatrons_fsdp(args)
    if args.load and not has_fsdp and format_of(tracked(Path(args.load))) == "torch_dcp":
        raise CheckpointError(
            f"{args.load} was saved by FSDP. Add --use-torch-fsdp2, or get torch_dist weights with "
            "`megatron-npu convert`."
        )


def _refuse_a_lone_iteration(folder: str | None) -> None:
    if _is_an_iteration(folder) and not is_tracked(folder):
        raise CheckpointError(
            f"{folder} is one iteration's folder, and no tracker beside it leads there. Put it in "
            f"a folder as iter_NNNNNNN, write that number into {TRACKER} next to it, and load that "
            "folder."
        )


def _refuse_to_save_into_a_model(folder: str | None) -> None:
    if holds_model(folder):
        raise OptionError(
            f"--save {folder} holds a Hugging Face model. Name a new folder for --load and --save, "
            "and this one with --pretrained-checkpoint."
        )


def _hugging_face_folder(args: Namespace) -> Path | None:
    """Return the folder to start from, if it is one in which Megatron would find no checkpoint."""
    named = () if is_tracked(args.load) else (args.load, args.pretrained_checkpoint)
    if folder := next(filter(holds_model, named), None):
        if args.ckpt_step:
            raise OptionError(f"{folder} has no iterations. Leave --ckpt-step out.")
        return Path(folder).resolve()
    return None


def _megatrons_choice(args: Namespace, candidates: Candidates) -> Source:
    can_resume = is_tracked(args.load)
    if not (root := args.load if can_resume else args.pretrained_checkpoint):
        return Source()
    if "://" not in root and not Path(root).exists():
        raise CheckpointError(f"--pretrained-checkpoint {root} does not exist. Correct the path.")
    folder = tracked(Path(root), args.ckpt_step)
    is_fresh_start = candidates.wants_only_weights or args.finetune or folder.name == "release"
    kind = Kind.RESUME if can_resume and not is_fresh_start else Kind.WEIGHTS_ONLY
    return Source(kind, folder, format_of(folder))


def _do_without_what_is_not_saved(args: Namespace, source: Source) -> None:
    """Resume a torch_dcp checkpoint even if it lacks the optimizer or the random states."""
    assert source.folder is not None
    parts = {key.partition(".")[0] for key in read_metadata(source.folder).state_dict_metadata}
    for part, flag in (("optimizer", "no_load_optim"), ("rng_state", "no_load_rng")):
        if part not in parts and not getattr(args, flag):
            notice(f"{source.folder} has no {part}, so the run goes on as with {flag_of(flag)}.")
            setattr(args, flag, True)


def _is_foreign(source: Source, args: Namespace, candidates: Candidates) -> bool:
    """Whether Megatron would fail on the source's format, as the run saves another."""
    if source.format == "torch":
        return is_sharded(args) or (candidates.wants_only_weights and args.ckpt_format != "torch")
    if source.format != "torch_dist":
        return False
    if is_sharded(args):
        return True
    # As for a converted model in a line with --ckpt-format torch.
    is_read_anyway = candidates.lora or args.auto_detect_ckpt_format
    return args.ckpt_format == "torch" and not is_read_anyway and source.kind is Kind.WEIGHTS_ONLY


def _take_over(source: Source, args: Namespace, candidates: Candidates) -> Source:
    assert source.folder is not None
    if candidates.lora or get(args, "use_legacy_models"):
        raise UnsupportedError("LoRA and legacy models start only from the format that they save.")
    if source.kind is Kind.RESUME:
        raise CheckpointError(
            f"FSDP resumes only torch_dcp checkpoints, and {source.folder} is none. Pass "
            "--finetune to start from its weights."
        )
    is_in_the_way = args.save and source.folder.parent.resolve() == Path(args.save).resolve()
    if is_in_the_way and source.folder.name != "release" and source.format != HUGGING_FACE:
        raise OptionError(
            f"--save would write into the iterations of {source.folder.parent}. Name a new folder "
            "for --load and --save, and this one with --pretrained-checkpoint."
        )
    args.load = args.pretrained_checkpoint = args.ckpt_step = None
    args.exit_on_missing_checkpoint = args.finetune = False
    return Source(source.kind, source.folder, source.format, is_ours_to_load=True)


def _base_and_adapter(args: Namespace, lora: Lora) -> Source:
    """Leave only an adapter in --load. The base is in --load, or is named by what is."""
    given = args.load
    if given and (is_checkpoint(Path(given)) or holds_model(given)) and not read_adapter(given):
        base, args.load = given, lora.folder
    else:
        base = args.pretrained_checkpoint or (lora.adapter.base if lora.adapter else None)
        args.load = lora.folder or given
    args.pretrained_checkpoint = None
    locate(args)
    _refuse_a_lone_iteration(args.load)
    if lora.folder and not is_tracked(args.load):
        remedy = how_to_track(Path(lora.folder))
        raise CheckpointError(f"--lora-load {lora.folder} has no tracker. {remedy}")
    if not base and (args.save or given):
        raise OptionError("LoRA needs a base model: name it with --pretrained-checkpoint.")
    source = _base(Path(base), args, lora.adapter) if base else Source()
    resumes_its_save = (
        lora.adapter and args.save and Path(args.save).resolve() == Path(args.load).resolve()
    )
    if is_tracked(args.save) and not resumes_its_save:
        raise OptionError(
            f"--save {args.save} already holds checkpoints. To resume them, pass --load "
            f"{args.save} --pretrained-checkpoint {base}. Otherwise name a new folder."
        )
    return source


def _base(path: Path, args: Namespace, adapter: Adapter | None) -> Source:
    if read_adapter(path):
        raise OptionError(
            f"{path} is a LoRA adapter, and cannot be a base model. Merge it first with "
            "`megatron-npu convert --merge`."
        )
    step = None
    if not is_tracked(args.load):  # with no adapter to resume, --ckpt-step is for the base
        step, args.ckpt_step = args.ckpt_step, None
    folder = tracked(path, step)
    is_legacy = get(args, "use_legacy_models") and format_of(folder) == "torch"
    base = Files(folder) if is_legacy else open_weights(folder)
    if adapter and args.load and is_checkpoint(Path(args.load)):
        adapter.check_base(base, quickly=True)  # one rank checks the rest, as it loads the base
    return Source(
        Kind.ADAPTER,
        base.folder.resolve(),
        HUGGING_FACE if holds_model(folder) else format_of(folder),
        is_ours_to_load=True,
        base_fingerprint=base.fingerprint(),
    )
