"""MindSpeed-LLM's flags: each is spelt Megatron's way, accepted with a notice, or refused."""

import argparse
from typing import Any

from megatron.core.package_info import __version__ as release

from megatron_npu.errors import UnsupportedError
from megatron_npu.log import notice
from megatron_npu.patching import Patcher
from megatron_npu.settings.mindspeed import rope
from megatron_npu.settings.mindspeed.declarations import FLAGS, NATIVE_VALUES, REFUSED_VALUES
from megatron_npu.settings.mindspeed.spellings import (
    Refusal,
    respell_values,
    warn_of_sequential_experts,
)

_PREFIX = "mindspeed_"


class _Watched(argparse._StoreAction):
    def __call__(self, parser: Any, args: Any, value: Any, flag: Any = None) -> None:
        vars(args).update({self.dest: value, _PREFIX + self.dest: value})


def add_mindspeed_flags(parser: argparse.ArgumentParser) -> None:
    """A script's own flag of the same name keeps its meaning."""
    group, taken = parser.add_argument_group("MindSpeed-LLM"), parser._option_string_actions
    for action in taken.values():
        if action.dest in rope.WATCHED and type(action) is argparse._StoreAction:
            action.__class__ = _Watched
    for flag in FLAGS:
        if flag.spelling not in taken:
            parsing: Any = {"type": flag.type} if flag.type else {"action": "store_true"}
            where: Any = {"dest": _PREFIX + flag.name, "default": argparse.SUPPRESS}
            group.add_argument(flag.spelling, help=flag.meaning, **where, **parsing)
    for spelling, values in REFUSED_VALUES.items():
        if choices := taken[spelling].choices:
            taken[spelling].choices = list(dict.fromkeys([*choices, *values]))


def translate_mindspeed_flags(args: Any) -> None:
    names = dict.fromkeys([*(flag.name for flag in FLAGS), *rope.WATCHED])
    given = {name: vars(args).pop(_PREFIX + name) for name in names if _PREFIX + name in args}
    problems = _refused_values(args)
    respell_values(args)
    warn_of_sequential_experts(args)
    rope.warn_of_an_idle_factor(args, given)
    for flag in (flag for flag in FLAGS if flag.name in given):
        try:
            if flag.translate:
                flag.translate(args, given)
            elif flag.is_refused:
                raise Refusal(flag.here)
            else:
                notice(f"{flag.spelling} has no effect here. {flag.here}")
        except Refusal as refusal:
            problems.append(f"{flag.spelling}: {flag.meaning} {refusal}")
    if problems:
        listing = "".join(f"\n  {problem}" for problem in problems)
        raise UnsupportedError(f"These flags of MindSpeed's cannot be honoured:{listing}")


def _refused_values(args: Any) -> list[str]:
    problems = []
    for spelling, values in REFUSED_VALUES.items():
        given = getattr(args, spelling[2:].replace("-", "_"), None)
        for word in given if isinstance(given, list) else [given]:
            is_native = word in NATIVE_VALUES and release in NATIVE_VALUES[word]
            if not is_native and (advice := values.get(str(word).partition(".")[0])):
                problems.append(f"{spelling} {word}: {advice}")
    return problems


def patch_mindspeed_flags(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.training.arguments.core_transformer_config_from_args",
        rope.config_from_args,
        why="MLA's YaRN takes the extended context for the original one",
        releases=rope.HAS_THE_FIRST_YARN,
    )
