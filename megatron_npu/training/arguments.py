"""Our flags in Megatron's parser, and our checks around its validation."""

import argparse
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from megatron_npu.backends.determinism import request_deterministic_algorithms, seed_everything
from megatron_npu.core.transformer.transformer_block import check_num_layer_list
from megatron_npu.data.raw_corpus import tokenize_raw_corpora
from megatron_npu.errors import OptionError, check_all
from megatron_npu.features.availability.flags import check_availability_flags
from megatron_npu.features.lora.checkpointing import check_lora_flags
from megatron_npu.patching import Patcher, overriding
from megatron_npu.settings import options
from megatron_npu.settings.mindspeed import add_mindspeed_flags, translate_mindspeed_flags
from megatron_npu.settings.moe import check_moe
from megatron_npu.settings.options.files import read_options
from megatron_npu.settings.unsupported import refuse_unsupported
from megatron_npu.training.attention_flags import check_attention_flags
from megatron_npu.training.checkpoint_args import note_defaults, pad_vocabulary
from megatron_npu.training.data_flags import check_data_flags
from megatron_npu.training.initial_weights import find_initial_weights
from megatron_npu.training.legacy_flags import check_legacy_flags
from megatron_npu.training.profiling import take_over_profiling
from megatron_npu.training.sharding_flags import check_sharding_flags
from megatron_npu.training.tokenizer import GROUP, add_later_flags, name_megatrons_tokenizer
from megatron_npu.training.unknown_flags import UnknownFlags

Provider = Callable[[argparse.ArgumentParser], argparse.ArgumentParser]

_FURTHER_CHOICES = {
    "--distributed-backend": ("hccl", "npu:hccl,cpu:gloo"),
    "--position-embedding-type": ("alibi",),
    "--moe-router-load-balancing-type": ("softmax_topk",),
    "--moe-token-dispatcher-type": ("alltoall_seq",),  # which Megatron has had, and MindSpeed has
}
_postponed_printouts: ContextVar[list[Callable[[], None]]] = ContextVar("postponed_printouts")


def number(text: str) -> int | float:
    value = float(text)
    return int(value) if value.is_integer() else value


def _add_patch_config(parser: "argparse._ActionsContainer") -> None:
    help = "A JSON or YAML file whose `patch` object holds options. Flags win over it."
    parser.add_argument("--patch-config", metavar="PATH", help=help)


def _read_patch_config() -> None:
    """Before the other flags are declared, whose defaults it changes."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    _add_patch_config(parser)
    options.set_defaults(read_options(parser.parse_known_args()[0].patch_config))


def add_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group(GROUP, conflict_handler="resolve")
    for option in options.OPTIONS.values():
        option.add_flag(group, options.default(option.name))
    _add_patch_config(group)
    stock = parser._option_string_actions
    add_later_flags(parser, group)
    if "--use-legacy-models" not in stock:  # from 0.18, so that we can say where they went
        group.add_argument("--use-legacy-models", action="store_true", help=argparse.SUPPRESS)
    stock["--rotary-base"].type = number  # published configs write 1e6 and 500000.0
    for flag, further in _FURTHER_CHOICES.items():
        if choices := stock[flag].choices:
            stock[flag].choices = list(dict.fromkeys([*choices, *further]))
    add_mindspeed_flags(parser)
    note_defaults(parser)
    return parser


def parse_args(
    backend: str,
    original: Callable[..., Any],
    extra_args_provider: Provider | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    unknown = UnknownFlags()

    def provider(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        # The script's own flags may repeat ours, which newer Megatron has derived from the config.
        ours = [option.flag for option in options.OPTIONS.values()]
        for action in list(parser._actions):
            if {*ours} & {*action.option_strings} or action.container.title == GROUP:  # type: ignore[attr-defined]
                action.container._remove_action(action)  # type: ignore[attr-defined]
                for flag in action.option_strings:
                    del parser._option_string_actions[flag]
        parser = extra_args_provider(parser) if extra_args_provider else parser
        return unknown.collect_from(add_flags(parser))

    _read_patch_config()
    parsed = original(provider, *args, **kwargs)
    unknown.refuse(lambda: _check_flags(backend, parsed, parsed))
    return parsed


def validate_args(
    backend: str, original: Callable[..., Any], args: Any, *rest: Any, **kwargs: Any
) -> Any:
    with _our_validation(backend, args, settings=args, parallel=args):
        return original(args, *rest, **kwargs)


def validate_yaml(
    backend: str, original: Callable[..., Any], args: Any, *rest: Any, **kwargs: Any
) -> Any:
    """The same for --yaml-cfg, which splits the settings into sections."""
    model, parallel = args.language_model, args.model_parallel
    merged = argparse.Namespace(**{**vars(args), **vars(model), **vars(parallel)})
    # Megatron demands a key for every field of the config.
    ours = options.checked({name: options.value(merged, name) for name in options.CONFIG_OPTIONS})
    vars(model).update(ours)
    vars(merged).update(ours)
    with _our_validation(backend, args, settings=merged, parallel=parallel):
        return original(args, *rest, **kwargs)


@contextmanager
def _our_validation(backend: str, args: Any, *, settings: Any, parallel: Any) -> Iterator[None]:
    """Our checks, Megatron's, our last changes, and then one printout."""
    _check_flags(backend, args, settings)
    pad_vocabulary(settings)
    variable_lengths = options.value(args, "variable_seq_lengths")
    with _one_printout(), _cuda_variables(backend, args), _what_we_allow(args):
        yield
        _drop_trivial_virtual_pipeline(parallel)
        if variable_lengths:  # which Megatron has reset
            args.variable_seq_lengths = parallel.variable_seq_lengths = True
            if not getattr(args, "num_experts", None):  # old releases check it even so
                args.moe_token_dispatcher_type = "alltoall"
        check_data_flags(backend, args)
        tokenize_raw_corpora(args)
    if options.value(settings, "use_deter_comp"):
        request_deterministic_algorithms()
        seed_everything(args.seed)


def _check_flags(backend: str, args: Any, settings: Any) -> None:
    check_all(
        (translate_mindspeed_flags, args),
        (check_legacy_flags, args),
        (refuse_unsupported, settings),
        (functools.partial(take_over_profiling, backend), args),
        (_check_virtual_pipeline, settings),
        (check_num_layer_list, settings),
        (check_moe, settings),
        (check_attention_flags, args),
        (name_megatrons_tokenizer, args),
        (check_availability_flags, args),
        (check_sharding_flags, args),
        (find_initial_weights, args),
        (check_lora_flags, args),
    )


def _check_virtual_pipeline(args: Any) -> None:
    per_stage = getattr(args, "num_layers_per_virtual_pipeline_stage", None)
    if per_stage and per_stage * args.pipeline_model_parallel_size == args.num_layers:
        raise OptionError(
            f"--num-layers-per-virtual-pipeline-stage {per_stage} gives each rank one stage, so "
            "nothing is interleaved. Lower it, or leave it out."
        )


def _drop_trivial_virtual_pipeline(args: Any) -> None:
    if getattr(args, "virtual_pipeline_model_parallel_size", None) == 1:
        args.virtual_pipeline_model_parallel_size = None
        args.overlap_p2p_comm = args.align_param_gather = False


def _cuda_variables(backend: str, args: Any) -> AbstractContextManager[Any]:
    """Megatron insists on values of variables that only CUDA and NCCL read."""
    if backend == "cuda":
        return nullcontext()
    fsdp_flags = ("use_torch_fsdp2", "use_custom_fsdp", "use_megatron_fsdp")
    uses_fsdp = any(getattr(args, flag, False) for flag in fsdp_flags)
    demanded = {"CUDA_DEVICE_MAX_CONNECTIONS": "8" if uses_fsdp else "1", "NCCL_ALGO": "Ring"}
    return overriding(os.environ, demanded)


def _what_we_allow(args: Any) -> AbstractContextManager[Any]:
    shown = {}
    if counts := options.value(args, "num_layer_list"):
        # Megatron demands equal stages unless it knows the size of the first.
        shown["decoder_first_pipeline_num_layers"] = counts[0]
    if getattr(args, "rotary_interleaved", False) and args.position_embedding_type == "rope":
        shown["apply_rope_fusion"] = False  # which 0.12 and 0.13 refuse beside it
        if getattr(args, "use_legacy_models", False):
            shown["rotary_interleaved"] = False
    if getattr(args, "use_torch_fsdp2", False):  # we keep a tied embedding in the root's unit
        shown["untie_embeddings_and_output_weights"] = True
    return overriding(vars(args), shown)


@contextmanager
def _one_printout() -> Iterator[None]:
    """Hold Megatron's printout of the arguments back until they are final."""
    printouts: list[Callable[[], None]] = []
    token = _postponed_printouts.set(printouts)
    try:
        yield
    finally:
        _postponed_printouts.reset(token)
    for printout in printouts:
        printout()


def print_args(original: Callable[..., None], title: str, args: Any) -> None:
    postponed = _postponed_printouts.get(None)
    if postponed is None:
        original(title, args)
    else:
        postponed.append(functools.partial(original, title, args))


def patch_arguments(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.training.arguments.parse_args",
        functools.partial(parse_args, patcher.backend.name),
        why="Our flags, a fractional --rotary-base, and further choices such as hccl",
    )
    for module, validate in (("arguments", validate_args), ("yaml_arguments", validate_yaml)):
        patcher.wrap(
            f"megatron.training.{module}.{validate.__name__}",
            functools.partial(validate, patcher.backend.name),
            why="Refuse what we lack in one message, and build no needless attention mask",
        )
        patcher.wrap(
            f"megatron.training.{module}._print_args",
            print_args,
            why="Print the arguments once, when they are final",
        )
