"""`--tokenizer-type PretrainedFromHF`: Megatron's HuggingFaceTokenizer around the one we load.

Megatron would load it again itself, with few of the settings. So while it builds its tokenizer, its
own modules are handed ours.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from megatron_npu import compat
from megatron_npu.data import provenance
from megatron_npu.data.collation import how_to_add_tokens
from megatron_npu.data.tokenizer import load_tokenizer
from megatron_npu.errors import OptionError, raise_all
from megatron_npu.patching import shadowing
from megatron_npu.settings import options, tokenizer
from megatron_npu.settings.options import get


def build(megatrons_builder: Callable[[], Any], args: Any) -> Any:
    """Build the tokenizer that `args` names, which from Megatron 0.21 is a config."""
    flags = _flags_for(args)
    name = getattr(flags, "tokenizer_name_or_path", None)
    if name is None or (args.tokenizer_type, args.tokenizer_model) != (tokenizer.MEGATRONS, name):
        return _callable_like_transformers(megatrons_builder())

    loaded = load_tokenizer(flags)
    if loaded.pad_token is None:
        loaded.pad_token = loaded.eos_token
    if (padded := get(args, "padded_vocab_size")) and padded < len(loaded):
        remedy = "Raise --padded-vocab-size, or leave it out."
        if get(flags, "valid_vocab_size"):
            remedy = how_to_add_tokens(len(loaded))
        raise OptionError(
            f"The model's vocabulary, {padded}, is smaller than the {len(loaded)} of {name}. "
            + remedy
        )
    provenance.warn_of_another_vocabulary(vars(flags), loaded)
    with _handing_over(loaded):
        built = megatrons_builder()
    library: Any = getattr(built, "_tokenizer", None)
    if hasattr(library, "include_special_tokens"):  # 0.15 and 0.16 leave a BOS out by default
        library.include_special_tokens = not get(args, "tokenizer_hf_no_include_special_tokens")
    built.tokenizer = loaded
    return built


def vocabulary_size(args: Any) -> int:
    """Of the tokenizer that the arguments name."""
    module = next(name for name, is_here in compat.TOKENIZER_BUILDERS.items() if is_here)
    return importlib.import_module(module).build_tokenizer(args).vocab_size


def _flags_for(args: Any) -> Any:
    """Megatron's tools skip the validation that resolves our flags, and a config has none."""
    if not hasattr(args, "tokenizer_name_or_path") and args.tokenizer_type != tokenizer.OURS:
        return options.parsed_arguments()
    raise_all(tokenizer.check(args))
    if (name := get(args, "tokenizer_name_or_path")) is not None:
        args.tokenizer_type = tokenizer.MEGATRONS
        args.tokenizer_model = args.tokenizer_name_or_path = name
    return args


@contextmanager
def _handing_over(loaded: Any) -> Iterator[None]:
    with ExitStack() as stack:
        if compat.HAS_CORE_TOKENIZERS:
            name = "megatron.core.tokenizers.text.libraries.huggingface_tokenizer"
            loader = SimpleNamespace(from_pretrained=lambda *args, **kwargs: loaded)
            stack.enter_context(shadowing(importlib.import_module(name), AutoTokenizer=loader))
        # The older class imports Transformers within its constructor, so it gets another.
        if older := sys.modules.get("megatron.training.tokenizer.tokenizer"):
            around = functools.partial(_around, older._HuggingFaceTokenizer, loaded)
            stack.enter_context(shadowing(older, _HuggingFaceTokenizer=around))
        yield


def _around(kind: Any, loaded: Any, name: str, trust_remote_code: bool = False, **more: Any) -> Any:
    built = kind.__new__(kind)
    super(kind, built).__init__(name, **more)
    built._tokenizer, built._vocab = loaded, loaded.get_vocab()
    built._inv_vocab = dict(zip(built._vocab.values(), built._vocab, strict=True))
    return built


def _callable_like_transformers(built: Any) -> Any:
    if not hasattr(built, "tokenizer"):
        built.tokenizer = functools.partial(_encode, built)
    return built


def _encode(built: Any, text: str) -> dict[str, list[int]]:
    ids = built.tokenize(text)
    return {"input_ids": ids, "attention_mask": [1] * len(ids), "token_type_ids": [0] * len(ids)}
