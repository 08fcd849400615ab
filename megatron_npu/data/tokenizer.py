"""Load the tokenizer that the flags describe."""

import json
from typing import Any

from megatron_npu.errors import OptionError
from megatron_npu.extras import require
from megatron_npu.settings import options


def load_tokenizer(args: Any) -> Any:
    name = args.tokenizer_name_or_path
    words = options.OPTIONS["tokenizer_kwargs"].check(options.value(args, "tokenizer_kwargs")) or []
    keywords = {key: _typed(value) for key, value in zip(words[::2], words[1::2], strict=True)}
    if "trust_remote_code" in keywords:
        raise OptionError("Pass --trust-remote-code as a flag, and not in --tokenizer-kwargs.")
    settings = {
        "use_fast": not options.value(args, "tokenizer_not_use_fast"),
        "trust_remote_code": getattr(args, "trust_remote_code", False),
    }
    if side := getattr(args, "tokenizer_padding_side", None):
        settings["padding_side"] = side
    if length := getattr(args, "seq_length", None):
        settings["model_max_length"] = length
    loader = require("transformers").AutoTokenizer
    try:
        tokenizer = loader.from_pretrained(name, **settings | keywords)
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


def _typed(word: str) -> Any:
    """As text, "False" would count as true."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(word, word))
    except ValueError:
        return word
