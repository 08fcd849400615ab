"""MindSpeed's flags for fine-tuning, and those that say how to tokenize a raw corpus."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

from megatron_npu import backends
from megatron_npu.log import notice
from megatron_npu.settings.check import is_interleaved
from megatron_npu.settings.mindspeed.spellings import Given, Refusal
from megatron_npu.settings.options import get
from megatron_npu.settings.options.option import flag_of

BLENDS = ("data_path", "train_data_path", "valid_data_path", "test_data_path")
HOSTS = "For preference data and reinforcement learning, run ms-swift or verl on megatron_npu."
_TEXT_HANDLER = "GeneralPretrainHandler"
_CHAT_HANDLERS = [
    f"{kind}InstructionHandler"
    for kind in ("AlpacaStyle", "SharegptStyle", "OpenAI", "General", "Hunyuan")
]


class RawCorpus(TypedDict):
    """The value of the argument `megatron_npu_raw_corpus`."""

    json_key: str
    append_eod: bool
    workers: int


def is_weight(word: str) -> bool:
    """A blend alternates weights and paths."""
    return word.replace(".", "", 1).isdigit()


def is_raw(word: str) -> bool:
    """Whether a data path names files to tokenize, and is no prefix of a dataset."""
    indices = f"{word}.idx", f"{word}_packed_input_ids_document.idx"
    return (
        not is_weight(word) and Path(word).exists() and not any(Path(x).exists() for x in indices)
    )


def has_raw(args: Namespace) -> bool:
    return any(is_raw(word) for name in BLENDS for word in get(args, name) or ())


def stage(args: Namespace, given: Given) -> None:
    if given["stage"] != "sft":
        raise Refusal(f"Only sft is built in. {HOSTS}")
    args.is_instruction_dataset = True


def accept(args: Namespace, given: Given) -> None:
    """Note how to tokenize. The work itself waits until no other flag can be refused."""
    if (handler := given["handler_name"]) in _CHAT_HANDLERS:
        args.is_instruction_dataset = True
    elif "Pairwise" in handler:
        raise Refusal(HOSTS)
    elif handler != _TEXT_HANDLER or (has_raw(args) and get(args, "is_instruction_dataset")):
        raise Refusal(
            f"Here that is {_TEXT_HANDLER} for plain text, and for conversations one of "
            f"{', '.join(_CHAT_HANDLERS)}. `megatron-npu preprocess` reads the same forms."
        )
    _note_how(args, given)


def _note_how(args: Namespace, given: Given) -> None:
    if not has_raw(args):
        return
    if not get(args, "tokenizer_name_or_path"):
        raise Refusal("It needs --tokenizer-name-or-path.")
    if (workers := given.get("workers", 1)) < 1:
        raise Refusal("It needs --workers of at least 1.")
    if "json_keys" in given and get(args, "is_instruction_dataset"):
        raise Refusal("For conversations, name the fields with --map-keys and not --json-keys.")
    key = given.get("json_keys", "text")
    args.megatron_npu_raw_corpus = RawCorpus(
        json_key=key, append_eod="append_eod" in given, workers=workers
    )


def passed_on(name: str) -> Callable[[Namespace, Given], None]:
    """The translation of a flag that is for `megatron-npu preprocess`."""

    def translate(args: Namespace, given: Given) -> None:
        if get(args, "is_instruction_dataset") and "handler_name" not in given:
            _note_how(args, given)
        if not get(args, "megatron_npu_raw_corpus"):
            notice(f"{flag_of(name)} has no effect without --handler-name and a raw corpus.")

    return translate


def prompt_type(args: Namespace, given: Given) -> None:
    """Tokenizing refuses a tokenizer that has no template."""
    flag = f"--prompt-type {given['prompt_type']}"
    if get(args, "is_instruction_dataset") and has_raw(args):
        whose = "that of --chat-template" if get(args, "chat_template") else "the tokenizer's own"
        notice(f"In the place of {flag}, the chat template is {whose}. See the sample below.")
    else:
        notice(f"{flag} has no effect here: preprocessed data has its template in its tokens.")


def variable_lengths(args: Namespace, given: Given) -> None:
    if backends.activate().name == "npu" and is_interleaved(args):
        notice("With virtual stages, HCCL needs batches of --seq-length. --pack fills those.")
    else:
        args.variable_seq_lengths = True
