"""`--tokenizer-type PretrainedFromHF`, which stands for Megatron's HuggingFaceTokenizer."""

from megatron_npu.errors import OptionError, Problems
from megatron_npu.settings.options import get

OURS, MEGATRONS = "PretrainedFromHF", "HuggingFaceTokenizer"


def check(args: object) -> Problems:
    name, kind = get(args, "tokenizer_name_or_path"), get(args, "tokenizer_type")
    if name is None and kind == OURS:
        yield OptionError(f"--tokenizer-type {OURS} needs --tokenizer-name-or-path.")
    if name is not None and kind not in (OURS, MEGATRONS, None):
        yield OptionError(f"--tokenizer-name-or-path is for --tokenizer-type {OURS}, not {kind}.")
