"""`--tokenizer-type PretrainedFromHF`: Megatron's HuggingFaceTokenizer around the one we load."""

import argparse
import functools
import importlib
from collections.abc import Callable
from typing import Any
from unittest import mock

from megatron.core.package_info import __version__ as release

from megatron_npu.data.tokenizer import load_tokenizer
from megatron_npu.errors import OptionError
from megatron_npu.extras import require
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases
from megatron_npu.settings import options

OURS, MEGATRONS = "PretrainedFromHF", "HuggingFaceTokenizer"
GROUP = "megatron_npu"
_BUILDERS = {
    "training.tokenizer.tokenizer": Releases(before="0.17"),
    "core.tokenizers.text.utils.build_tokenizer": Releases(since="0.15", before="0.17"),
    "core.tokenizers.utils.build_tokenizer": Releases(since="0.17"),
}
_LATER_FLAGS: dict[str, dict[str, Any]] = {
    "--trust-remote-code": {"action": "store_true", "help": "Run the code that a tokenizer ships."},
    "--padded-vocab-size": {"type": int, "help": "The size of the model's vocabulary."},
}


def add_tokenizer_args(original: Callable[[Any], Any], parser: argparse.ArgumentParser) -> Any:
    """Megatron's tools parse only these flags."""
    parser = original(parser)
    group, stock = parser.add_argument_group(GROUP), parser._option_string_actions
    if choices := stock["--tokenizer-type"].choices:
        stock["--tokenizer-type"].choices = [*choices, OURS]
    for name, option in options.OPTIONS.items():
        if name.startswith("tokenizer_") and option.flag not in stock:
            option.add_flag(group, options.default(name))
    add_later_flags(parser, group)
    return parser


def add_later_flags(parser: argparse.ArgumentParser, group: Any) -> None:
    """Those that newer releases have."""
    for flag, settings in _LATER_FLAGS.items():
        if flag not in parser._option_string_actions:
            group.add_argument(flag, **settings)


def name_megatrons_tokenizer(args: Any) -> None:
    """So a checkpoint's arguments name a tokenizer that stock Megatron can load."""
    name, kind = (
        options.value(args, "tokenizer_name_or_path"),
        getattr(args, "tokenizer_type", None),
    )
    if name is None:
        if kind == OURS:
            raise OptionError(f"--tokenizer-type {OURS} needs --tokenizer-name-or-path.")
    elif kind in (OURS, MEGATRONS, None):
        args.tokenizer_type, args.tokenizer_model = MEGATRONS, name
        args.tokenizer_name_or_path = name
    else:
        raise OptionError(f"--tokenizer-name-or-path is for --tokenizer-type {OURS}, not {kind}.")


def build_tokenizer(original: Callable[..., Any], args: Any, **kwargs: Any) -> Any:
    if hasattr(args, "tokenizer_name_or_path") or args.tokenizer_type == OURS:
        name_megatrons_tokenizer(args)
        flags = args
    else:  # from 0.21 a config, which has none of our flags
        flags = options.parsed_arguments()
    name = getattr(flags, "tokenizer_name_or_path", None)
    if name is None or (args.tokenizer_type, args.tokenizer_model) != (MEGATRONS, name):
        return _callable_like_transformers(original(args, **kwargs))

    loaded = load_tokenizer(flags)
    if loaded.pad_token is None:
        loaded.pad_token = loaded.eos_token
    if (padded := getattr(args, "padded_vocab_size", None)) and padded < len(loaded):
        raise OptionError(
            f"The model's vocabulary, {padded}, is smaller than the {len(loaded)} of {name}. "
            "Raise --padded-vocab-size, or leave it out."
        )
    auto = require("transformers").AutoTokenizer  # to which Megatron passes few settings
    with mock.patch.object(auto, "from_pretrained", return_value=loaded):
        tokenizer = original(args, **kwargs)
    # 0.15 and 0.16 leave a BOS out by default.
    library: Any = getattr(tokenizer, "_tokenizer", None)
    if hasattr(library, "include_special_tokens"):
        library.include_special_tokens = not getattr(
            args, "tokenizer_hf_no_include_special_tokens", False
        )
    tokenizer.tokenizer = loaded
    return tokenizer


def vocabulary_size(args: Any) -> int:
    """Of the tokenizer that the arguments name."""
    module = next(name for name, releases in _BUILDERS.items() if release in releases)
    return importlib.import_module(f"megatron.{module}").build_tokenizer(args).vocab_size


def _callable_like_transformers(tokenizer: Any) -> Any:
    if not hasattr(tokenizer, "tokenizer"):
        tokenizer.tokenizer = functools.partial(_encode, tokenizer)
    return tokenizer


def _encode(tokenizer: Any, text: str) -> dict[str, list[int]]:
    ids = tokenizer.tokenize(text)
    return {"input_ids": ids, "attention_mask": [1] * len(ids), "token_type_ids": [0] * len(ids)}


def patch_tokenizer(patcher: Patcher) -> None:
    why = f"--tokenizer-type {OURS} and its flags"
    patcher.wrap("megatron.training.arguments._add_tokenizer_args", add_tokenizer_args, why=why)
    for module, releases in _BUILDERS.items():
        patcher.wrap(
            f"megatron.{module}.build_tokenizer", build_tokenizer, why=why, releases=releases
        )
