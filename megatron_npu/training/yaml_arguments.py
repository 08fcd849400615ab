"""The same stages of settings for --yaml-cfg, which splits the arguments into sections."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from megatron_npu.errors import raise_all
from megatron_npu.patching import Patcher
from megatron_npu.settings import options
from megatron_npu.settings.check import check
from megatron_npu.settings.resolve import resolve
from megatron_npu.settings.translate import translate
from megatron_npu.settings.unsupported import turn_off_idle
from megatron_npu.training.arguments import megatrons_validation


def validate_yaml(original: Callable[..., Any], args: Any, *rest: Any, **kwargs: Any) -> Any:
    untranslated = translate(args)
    model, parallel = args.language_model, args.model_parallel
    turn_off_idle(model)
    turn_off_idle(parallel)
    merged = Namespace(**{**vars(args), **vars(model), **vars(parallel)})
    for name, option in options.CONFIG_OPTIONS.items():  # Megatron demands a key for every field
        value = option.check(options.value(merged, name))
        setattr(model, name, value)
        setattr(merged, name, value)
    raise_all([*untranslated, *check(merged)])
    vars(args).update(resolve(merged))
    with megatrons_validation("megatron.training.yaml_arguments", args, parallel):
        return original(args, *rest, **kwargs)


def patch_yaml_arguments(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.training.yaml_arguments.validate_yaml",
        validate_yaml,
        why="Refuse what we lack in one message, and build no needless attention mask",
    )
