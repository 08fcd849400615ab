"""The fourth stage of the settings: open files, tokenize and seed, as `args` become the run's.

Every release calls `set_args` right after its validation, before it builds a tokenizer or a model.
"""

from argparse import Namespace
from collections.abc import Callable

from megatron_npu.backends.determinism import request_deterministic_algorithms, seed_everything
from megatron_npu.checkpoints import source
from megatron_npu.checkpoints.source import Candidates, Source
from megatron_npu.data import raw_corpus
from megatron_npu.features.fsdp.settings import Settings
from megatron_npu.features.lora import checkpointing as lora
from megatron_npu.patching import Patcher
from megatron_npu.settings.options import get

# Hosts also call `set_args` with arguments of their own making, which are not ours to prepare.
_validated: Namespace | None = None
# Kept beside Megatron's global `args`, and not in them: checkpoints would save its class.
_source = Source()
_source_is_for: Namespace | None = None


def prepare_when_set(args: Namespace) -> None:
    global _validated
    _validated = args


def weight_source(args: Namespace) -> Source:
    """Where the weights of the run with these arguments come from."""
    return _source if args is _source_is_for else Source()


def prepare(args: Namespace) -> Source:
    """Refuse what is missing or damaged, and only then do what takes long."""
    if path := get(args, "fsdp2_config_path"):
        Settings.read(path, args.world_size)
    candidates = Candidates(
        resume_from=args.save if get(args, "enable_high_availability") else None,
        lora=lora.candidate(args),
        wants_only_weights=get(args, "get_dist_model_load_from_pt"),
    )
    chosen = source.settle(args, candidates)
    raw_corpus.refuse_missing_corpora(args)
    raw_corpus.tokenize_raw_corpora(args)
    if get(args, "use_deter_comp"):
        request_deterministic_algorithms()
        seed_everything(args.seed)
    return chosen


def set_args(original: Callable[[Namespace], None], args: Namespace) -> None:
    global _validated, _source, _source_is_for
    if args is _validated and args is not None:
        _validated = None
        _source, _source_is_for = prepare(args), args
    original(args)


def patch_global_vars(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.training.global_vars.set_args",
        set_args,
        why="Choose where the weights come from, and tokenize a raw corpus, after validation",
    )
