"""Keep MindSpeed's flags that were given under names of their own, until `translate` takes them."""

import argparse
from typing import Any

from megatron_npu.settings.mindspeed import attention, rope
from megatron_npu.settings.mindspeed.declarations import FLAGS
from megatron_npu.settings.mindspeed.refused import REFUSED_VALUES
from megatron_npu.settings.mindspeed.spellings import Given

_PREFIX = "mindspeed_"
_WATCHED = (*rope.WATCHED, *attention.WATCHED)


class _Watched(argparse._StoreAction):
    """For a flag of Megatron's whose meaning depends on whether it was given at all."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: Any = None) -> None:
        setattr(args, self.dest, value)
        setattr(args, _PREFIX + self.dest, value)


def add_mindspeed_flags(parser: argparse.ArgumentParser) -> None:
    """Declare them all, except where a script has a flag of its own with the same name."""
    group, taken = parser.add_argument_group("MindSpeed-LLM"), parser._option_string_actions
    for action in taken.values():
        if action.dest in _WATCHED and type(action) is argparse._StoreAction:
            action.__class__ = _Watched
    for flag in FLAGS:
        if flag.spelling not in taken:
            where: Any = {"dest": _PREFIX + flag.name, "default": argparse.SUPPRESS}
            group.add_argument(flag.spelling, help=flag.help, **where, **flag.parsing)
    for spelling, values in REFUSED_VALUES.items():
        if spelling == "--context-parallel-algo":  # ours, whose values are checked later too
            taken[spelling].type = str
        if choices := taken[spelling].choices:
            taken[spelling].choices = list(dict.fromkeys([*choices, *values]))


def take_given(args: argparse.Namespace) -> Given:
    """Remove the flags that were given from `args`, and return their values by name."""
    names = dict.fromkeys([*(flag.name for flag in FLAGS), *_WATCHED])
    return {name: vars(args).pop(_PREFIX + name) for name in names if _PREFIX + name in vars(args)}
