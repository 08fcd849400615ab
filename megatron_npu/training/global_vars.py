"""The fourth stage of the settings: open files, tokenize and seed, as `args` become the run's.

Every release calls `set_args` right after its validation, before it builds a tokenizer or a model.
"""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_npu import backends
from megatron_npu.backends import cluster
from megatron_npu.backends.determinism import request_deterministic_algorithms, seed_everything
from megatron_npu.checkpoints import differences, progress, saved_arguments, source
from megatron_npu.checkpoints.formats import origin
from megatron_npu.checkpoints.formats.torch_dist import tracked
from megatron_npu.checkpoints.huggingface.reader import holds_model
from megatron_npu.checkpoints.source import Candidates, Kind, Source
from megatron_npu.data import provenance, raw_corpus
from megatron_npu.features import final_export
from megatron_npu.features.fsdp.settings import Settings
from megatron_npu.features.lora import checkpointing as lora
from megatron_npu.log import is_first_rank
from megatron_npu.patching import Patcher
from megatron_npu.settings.options import get
from megatron_npu.settings.parser import DERIVED

# Kept beside Megatron's global `args`, and not in them: checkpoints would save its class.
_source = Source()


def prepare_when_set(args: Namespace) -> None:
    """Mark validated arguments. Hosts also set arguments that they have made themselves."""
    args.megatron_npu_stage = "validated"


def weight_source(args: Namespace) -> Source:
    """Where the weights of the run with these arguments, or with a copy of them, come from."""
    return _source if get(args, "megatron_npu_stage") == "prepared" else Source()


def prepare(args: Namespace) -> Source:
    """Refuse what is missing or damaged, and only then do what takes long."""
    if path := get(args, "fsdp2_config_path"):
        Settings.read(path, args.world_size // args.tensor_model_parallel_size)
    resume_from = args.save if get(args, "enable_high_availability") else None
    candidates = Candidates(
        resume_from=resume_from,
        lora=lora.candidate(args, resume_from or args.load),
        wants_only_weights=get(args, "get_dist_model_load_from_pt"),
    )
    saved_arguments.refuse_a_config_without_weights(args)
    chosen = source.settle(args, candidates)
    saved = saved_arguments.read(chosen.folder)
    if holds_model(chosen.folder):
        saved_arguments.adopt_vocabulary(args, saved)
    if chosen.folder:
        differences.check(args, saved, chosen.folder)
    if chosen.kind is Kind.ADAPTER and args.load:
        saved |= saved_arguments.read(tracked(Path(args.load), args.ckpt_step))
    progress.check(args, saved, has_weights=chosen.kind is not Kind.RANDOM)
    raw_corpus.refuse_missing_corpora(args)
    raw_corpus.tokenize_raw_corpora(args)
    # What an export needs goes from each checkpoint to the next.
    setattr(args, origin.ARGUMENT, get(args, origin.ARGUMENT) or saved.get(origin.ARGUMENT))
    setattr(args, provenance.ARGUMENT, provenance.of_run(args, saved))
    final_export.check(args)
    if backends.activate().name == "npu":
        cluster.set_defaults(args.distributed_timeout_minutes * 60)
    if get(args, "use_deter_comp"):
        request_deterministic_algorithms()
        seed_everything(args.seed)
    return chosen


def set_args(original: Callable[[Namespace], None], args: Namespace) -> None:
    global _source
    if get(args, "megatron_npu_stage") == "validated":
        printed = dict(vars(args))
        _source = prepare(args)
        _print_changes(printed, args)
        args.megatron_npu_stage = "prepared"
    original(args)


def _print_changes(printed: dict[str, Any], args: Namespace) -> None:
    """Complete Megatron's list of the arguments, which its validation has printed."""
    for name, value in sorted(vars(args).items()):
        if is_first_rank() and name not in DERIVED and value != printed.get(name):
            print(f"  {name} is now {value}", flush=True)


def patch_global_vars(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.training.global_vars.set_args",
        set_args,
        why="Choose where the weights come from, and tokenize a raw corpus, after validation",
    )
