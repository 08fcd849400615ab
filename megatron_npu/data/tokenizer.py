"""Load the Hugging Face tokenizer that a command's flags describe."""

import argparse
import copy
import json
from typing import Any, NamedTuple

from megatron_npu.errors import OptionError
from megatron_npu.extras import require
from megatron_npu.settings import options


class TokenizerChoice(NamedTuple):
    """What a user says about the tokenizer of a model that may bring its own."""

    name_or_path: str | None = None
    trust_remote_code: bool = False

    def load(self, saved_flags: argparse.Namespace | None = None) -> Any:
        """Load the tokenizer that the user named, or else that of a checkpoint's flags, or None."""
        if self.name_or_path:
            flags = argparse.Namespace(tokenizer_name_or_path=self.name_or_path)
        elif saved_flags is not None:
            flags = copy.copy(saved_flags)
        else:
            return None
        flags.trust_remote_code = self.trust_remote_code  # only the user can allow that
        return load_tokenizer(flags)


def load_tokenizer(args: Any) -> Any:
    """Return Transformers' tokenizer for `tokenizer_name_or_path`. All other flags are optional.

    Preprocessing, training and conversion all load it here, so that they agree on the tokens.
    """
    name, keywords = args.tokenizer_name_or_path, _keywords(args)
    loader = require("transformers").AutoTokenizer
    try:
        tokenizer = loader.from_pretrained(name, **keywords)
    except Exception as error:  # Transformers raises a dozen kinds, and tokenizers a bare one
        remedy = "Give the folder of its files, or its name on the Hugging Face Hub."
        if "trust_remote_code" in str(error):
            remedy = "It needs code of its own. If you trust that, pass --trust-remote-code."
        reason = str(error).strip().partition("\n")[0]
        raise OptionError(f"Cannot load the tokenizer {name}. {remedy} ({reason})") from error
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # made up from a model's config
        raise OptionError(f"{name} holds no tokenizer's vocabulary. Add its tokenizer.json.")
    extra = range(getattr(args, "vocab_extra_ids", 0) or 0)
    tokenizer.add_tokens([f"<extra_id_{i}>" for i in extra], special_tokens=True)
    return tokenizer


def _keywords(args: Any) -> dict[str, Any]:
    """The keywords for `from_pretrained`. Those in `--tokenizer-kwargs` override the others."""
    words = options.OPTIONS["tokenizer_kwargs"].check(options.value(args, "tokenizer_kwargs")) or []
    given = {key: _typed(value) for key, value in zip(words[::2], words[1::2], strict=True)}
    if "trust_remote_code" in given:
        raise OptionError("Pass --trust-remote-code as a flag, and not in --tokenizer-kwargs.")
    keywords = {
        "use_fast": not options.value(args, "tokenizer_not_use_fast"),
        "trust_remote_code": getattr(args, "trust_remote_code", False),
    }
    if side := getattr(args, "tokenizer_padding_side", None):
        keywords["padding_side"] = side
    if length := getattr(args, "seq_length", None):
        keywords["model_max_length"] = length
    return keywords | given


def _typed(word: str) -> Any:
    """Read a word as JSON or as one of Python's constants. As text, "False" would count as true."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(word, word))
    except ValueError:
        return word
