"""--handler-name: a raw corpus among the data paths is tokenized once, and then reused."""

import hashlib
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from megatron_npu.data.tokenizer import load_tokenizer
from megatron_npu.errors import DataError
from megatron_npu.log import notice
from megatron_npu.settings import options
from megatron_npu.settings.mindspeed.spellings import Given, Refusal, spelling

BLENDS = ("data_path", "train_data_path", "valid_data_path", "test_data_path")
_PENDING = "raw_corpus_settings"
_ENDING = ".tokenized"


def accept(args: Any, given: Given) -> None:
    """The work itself waits until no other flag can be refused."""
    has_raw = any(_is_raw(word) for name in BLENDS for word in getattr(args, name, None) or ())
    is_chat = options.value(args, "is_instruction_dataset")
    if given["handler_name"] != "GeneralPretrainHandler" or (has_raw and is_chat):
        raise Refusal(
            "Here it does so for plain text, as GeneralPretrainHandler. Run `megatron-npu "
            "preprocess` on other data, and pass the flags that it prints."
        )
    if not has_raw:
        return
    if not options.value(args, "tokenizer_name_or_path"):
        raise Refusal("It needs --tokenizer-name-or-path.")
    if given.get("workers", 1) < 1:
        raise Refusal("It needs --workers of at least 1.")
    vars(args)[_PENDING] = given


def passed_on(name: str) -> Callable[[Any, Given], None]:
    def warn_if_idle(args: Any, given: Given) -> None:
        if _PENDING not in args:
            notice(f"{spelling(name)} has no effect without --handler-name and a raw corpus.")

    return warn_if_idle


def tokenize_raw_corpora(args: Any) -> None:
    if given := vars(args).pop(_PENDING, None):
        identity = _identity_of(load_tokenizer(args))
        for name in filter(vars(args).get, BLENDS):
            words = getattr(args, name)
            blend = [_tokenized(w, args, given, identity) if _is_raw(w) else w for w in words]
            setattr(args, name, blend)


def _is_raw(word: str) -> bool:
    is_weight = word.replace(".", "", 1).isdigit()
    return not is_weight and Path(word).exists() and not Path(f"{word}.idx").exists()


def _tokenized(word: str, args: Any, given: Given, identity: tuple[Any, ...]) -> str:
    """Return the indexed dataset's prefix."""
    corpus, key = Path(word).absolute(), given.get("json_keys", "text")
    folder = Path(args.data_cache_path or corpus.parent, corpus.name + _ENDING)
    flags = [f"--json-keys={key}", *["--append-eod"] * ("append_eod" in given)]
    flags += _tokenizer_flags(args)
    try:
        files = _files_of(corpus)
        output = folder / _fingerprint(files, flags, identity)
        prefix = f"{output}_{key}_document"
        if not _is_complete(prefix):
            notice(f"Tokenizing {corpus} into {prefix}. Later runs reuse it.")
            folder.mkdir(parents=True, exist_ok=True)
            # Not a barrier, which would time out, and would not tell which nodes share the folder.
            with FileLock(f"{output}.lock"):
                if not _is_complete(prefix):
                    flags += [f"--tokenizer-name-or-path={args.tokenizer_name_or_path}"]
                    flags += [f"--workers={given.get('workers', 1)}", f"--output-prefix={output}"]
                    _preprocess(corpus, [*flags, "--input", *map(str, files)])
    except OSError as error:
        raise DataError(
            f"Cannot tokenize {corpus} into {folder}: {error}. Name a writable folder with "
            "--data-cache-path, or run `megatron-npu preprocess` first."
        ) from None
    return prefix


def _files_of(corpus: Path) -> list[Path]:
    if not corpus.is_dir():
        return [corpus]
    files = sorted(p for p in corpus.iterdir() if p.name[0] != "." and p.suffix != _ENDING)
    if not files:
        raise DataError(f"The corpus {corpus} is an empty folder. Correct the data path.")
    return files


def _tokenizer_flags(args: Any) -> list[str]:
    switches = "tokenizer_not_use_fast", "trust_remote_code"
    flags = [spelling(name) for name in switches if getattr(args, name, False)]
    if words := options.value(args, "tokenizer_kwargs"):
        flags += ["--tokenizer-kwargs", *words]
    return flags


def _identity_of(tokenizer: Any) -> tuple[Any, ...]:
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else None
    marks = tokenizer("").input_ids, tokenizer.eos_token_id
    return rules or sorted(tokenizer.get_vocab().items()), marks


def _fingerprint(files: list[Path], flags: list[str], identity: tuple[Any, ...]) -> str:
    """Of what decides the tokens. Reading a corpus would take too long, so its times stand in."""
    stamps = [(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in files]
    return hashlib.sha256(repr((stamps, flags, *identity)).encode()).hexdigest()[:16]


def _is_complete(prefix: str) -> bool:
    return all(Path(prefix + suffix).exists() for suffix in (".bin", ".idx"))


def _preprocess(corpus: Path, flags: list[str]) -> None:
    """In a process of its own, since it forks workers and this one may hold a device."""
    command = [sys.executable, "-m", "megatron_npu", "preprocess", *flags]
    # Not `run`, which on Ctrl-C kills it before it has removed its partial files.
    if status := subprocess.Popen(command, stdout=subprocess.DEVNULL).wait():
        reason = "Its message is above." if status > 0 else f"Signal {-status} ended it."
        if corpus.is_dir():
            reason += " The folder must hold the corpus's files alone, and no subfolder."
        raise DataError(f"`megatron-npu preprocess` failed on {corpus}. {reason}")
