"""Add our flags to Megatron's parser, and widen some of its own."""

import argparse
from typing import Any

from megatron_npu.settings import options, tokenizer
from megatron_npu.settings.defaults import defaults
from megatron_npu.settings.mindspeed.parsing import add_mindspeed_flags
from megatron_npu.settings.options.files import read_options

GROUP = "megatron_npu"
# The arguments that have no flag, with their defaults. Checkpoints save them, so they are plain.
DERIVED: dict[str, Any] = {
    "backend_profile": False,  # --profile, where the backend's own profiler takes it over
    "data_provenance": None,  # how the data was preprocessed, for the tokenizer of an export
    "huggingface_origin": None,  # what a converted checkpoint keeps of its source
    "megatron_npu_is_our_script": None,  # whose datasets are known before they are built
    "megatron_npu_stage": None,  # "validated", and then "prepared"
    "megatron_npu_raw_corpus": None,  # how --handler-name tokenizes, until it has
}

_FURTHER_CHOICES = {
    "--distributed-backend": ("hccl", "npu:hccl,cpu:gloo"),
    "--position-embedding-type": ("alibi", "yarn"),
    "--moe-router-load-balancing-type": ("softmax_topk", "pai_megatron_aux_loss"),
    "--moe-token-dispatcher-type": ("alltoall_seq",),  # which Megatron has had, and MindSpeed has
}
# Flags that newer releases have, and that we give to the older ones.
_LATER_FLAGS: dict[str, dict[str, Any]] = {
    "--trust-remote-code": {"action": "store_true", "help": "Run the code that a tokenizer ships."},
    "--padded-vocab-size": {"type": int, "help": "The size of the model's vocabulary."},
}


def number(text: str) -> int | float:
    value = float(text)
    return int(value) if value.is_integer() else value


def read_patch_config() -> None:
    """Take --patch-config from the command line. It changes the defaults of the other flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    _add_patch_config(parser)
    options.set_defaults(read_options(parser.parse_known_args()[0].patch_config))


def remove_our_flags(parser: argparse.ArgumentParser) -> None:
    """Make room for a script that declares a flag of the same name as one of ours.

    Megatron's parser has some of ours already: the tokenizer's, and from 0.16 those that it derives
    from the config's fields.
    """
    ours = {option.flag for option in options.OPTIONS.values()}
    for group in parser._action_groups:
        for action in list(group._group_actions):
            if group.title == GROUP or ours.intersection(action.option_strings):
                group._remove_action(action)
                for flag in action.option_strings:
                    del parser._option_string_actions[flag]


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(GROUP, conflict_handler="resolve")
    for option in options.OPTIONS.values():
        option.add_flag(group, options.default(option.name))
    _add_patch_config(group)
    _add_later_flags(parser, group)
    declared = parser._option_string_actions
    if "--use-legacy-models" not in declared:  # from 0.18, so that we can say where they went
        group.add_argument("--use-legacy-models", action="store_true", help=argparse.SUPPRESS)
    declared["--rotary-base"].type = number  # published configs write 1e6 and 500000.0
    for flag, further in _FURTHER_CHOICES.items():
        if choices := declared[flag].choices:
            declared[flag].choices = list(dict.fromkeys([*choices, *further]))
    add_mindspeed_flags(parser)
    parser.set_defaults(**DERIVED)
    # Of several flags for one argument, the first decides.
    defaults.update({action.dest: action.default for action in reversed(parser._actions)})


def add_tokenizer_flags(parser: argparse.ArgumentParser) -> None:
    """For Megatron's tools, which parse the tokenizer's flags alone."""
    group, declared = parser.add_argument_group(GROUP), parser._option_string_actions
    if choices := declared["--tokenizer-type"].choices:
        declared["--tokenizer-type"].choices = [*choices, tokenizer.OURS]
    for name, option in options.OPTIONS.items():
        if name.startswith("tokenizer_") and option.flag not in declared:
            option.add_flag(group, options.default(name))
    _add_later_flags(parser, group)


def _add_patch_config(parser: "argparse._ActionsContainer") -> None:
    help = "A JSON or YAML file whose `patch` object holds options. Flags win over it."
    parser.add_argument("--patch-config", metavar="PATH", help=help)


def _add_later_flags(parser: argparse.ArgumentParser, group: "argparse._ArgumentGroup") -> None:
    for flag, settings in _LATER_FLAGS.items():
        if flag not in parser._option_string_actions:
            group.add_argument(flag, **settings)
