"""--handler-name and its flags, which say how to tokenize a raw corpus among the data paths."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

from megatron_npu.log import notice
from megatron_npu.settings.mindspeed.spellings import Given, Refusal
from megatron_npu.settings.options import get
from megatron_npu.settings.options.option import flag_of

BLENDS = ("data_path", "train_data_path", "valid_data_path", "test_data_path")


class RawCorpus(TypedDict):
    """The value of the argument `megatron_npu_raw_corpus`."""

    json_key: str
    append_eod: bool
    workers: int


def is_weight(word: str) -> bool:
    """A blend alternates weights and paths."""
    return word.replace(".", "", 1).isdigit()


def is_raw(word: str) -> bool:
    return not is_weight(word) and Path(word).exists() and not Path(f"{word}.idx").exists()


def accept(args: Namespace, given: Given) -> None:
    """Note how to tokenize. The work itself waits until no other flag can be refused."""
    has_raw = any(is_raw(word) for name in BLENDS for word in get(args, name) or ())
    is_chat = get(args, "is_instruction_dataset")
    if given["handler_name"] != "GeneralPretrainHandler" or (has_raw and is_chat):
        raise Refusal(
            "Here it does so for plain text, as GeneralPretrainHandler. Run `megatron-npu "
            "preprocess` on other data, and pass the flags that it prints."
        )
    if not has_raw:
        return
    if not get(args, "tokenizer_name_or_path"):
        raise Refusal("It needs --tokenizer-name-or-path.")
    if (workers := given.get("workers", 1)) < 1:
        raise Refusal("It needs --workers of at least 1.")
    key = given.get("json_keys", "text")
    args.megatron_npu_raw_corpus = RawCorpus(
        json_key=key, append_eod="append_eod" in given, workers=workers
    )


def passed_on(name: str) -> Callable[[Namespace, Given], None]:
    """The translation of a flag that `accept` has read, if it was needed."""

    def warn_if_idle(args: Namespace, given: Given) -> None:
        if not get(args, "megatron_npu_raw_corpus"):
            notice(f"{flag_of(name)} has no effect without --handler-name and a raw corpus.")

    return warn_if_idle
