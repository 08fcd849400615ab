"""Make the data paths ready: refuse a missing one, and tokenize a raw one once for reuse."""

import glob
import hashlib
import json
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from filelock import FileLock

from megatron_npu.data import provenance
from megatron_npu.data.chat import prefix_of
from megatron_npu.data.tokenizer import load_tokenizer
from megatron_npu.errors import DataError, OptionError
from megatron_npu.log import is_first_rank, notice
from megatron_npu.settings.mindspeed.corpus import BLENDS, RawCorpus, is_raw, is_weight
from megatron_npu.settings.options import get
from megatron_npu.settings.options.option import flag_of

_ENDING = ".tokenized"
_PLAINLY = RawCorpus(json_key="text", append_eod=False, workers=1)


def refuse_missing_corpora(args: Namespace) -> None:
    """Megatron would notice only once it has built the model.

    The first rank looks, since a node of middle pipeline stages needs no data.
    """
    if not is_first_rank() or get(args, "mock_data") or get(args, "ckpt_convert_format"):
        return
    for name in BLENDS:
        for word in get(args, name) or ():
            if _is_a_local_path(word) and not glob.glob(glob.escape(word) + "*"):
                raise DataError(
                    f"{flag_of(name)} names {word}, and no file starts with that. Give the prefix "
                    "that `megatron-npu preprocess` printed."
                )


def _is_a_local_path(word: str) -> bool:
    """A script with a dataset of its own may take a URL, a pattern, or a name on a hub."""
    if is_weight(word) or any(mark in word for mark in ":*?[{,"):
        return False
    is_in_a_folder_here = "/" in word and Path(word).parent.is_dir()
    return is_in_a_folder_here or word.startswith(("/", ".")) or word.endswith("_document")


def tokenize_raw_corpora(args: Namespace) -> None:
    """Put the prefix of its indexed dataset in the place of each raw corpus that is surely ours.

    Another script may read raw conversations itself, so those wait until it asks for our dataset.
    """
    is_ours = get(args, "is_instruction_dataset") and get(args, "megatron_npu_is_our_script")
    if get(args, "megatron_npu_raw_corpus") or is_ours:
        _replace_raw_corpora(args)


def tokenize_conversations(args: Namespace, config: Any) -> None:
    """Do the same for a script that is building our dataset of conversations, from `config`."""
    if not (prefixes := _replace_raw_corpora(args)):
        return
    for blend in filter(None, (config.blend, *(config.blend_per_split or ()))):
        blend[0][:] = [prefixes.get(path, path) for path in blend[0]]
    setattr(args, provenance.ARGUMENT, provenance.of_run(args, vars(args)))


def _replace_raw_corpora(args: Namespace) -> dict[str, str]:
    """Return the prefix that has taken each one's place."""
    if not (raw := [word for name in BLENDS for word in get(args, name) or () if is_raw(word)]):
        return {}
    if not get(args, "tokenizer_name_or_path"):
        raise OptionError(
            f"Tokenizing {raw[0]} needs --tokenizer-type PretrainedFromHF --tokenizer-name-or-path."
        )
    how = get(args, "megatron_npu_raw_corpus") or _PLAINLY
    identity = _identity_of(args)
    prefixes = {word: _tokenized(word, args, how, identity) for word in raw}
    for name in BLENDS:
        if words := get(args, name):
            setattr(args, name, [prefixes.get(word, word) for word in words])
    args.megatron_npu_raw_corpus = None
    return prefixes


def _tokenized(word: str, args: Namespace, how: RawCorpus, identity: tuple[Any, ...]) -> str:
    """Return the indexed dataset's prefix."""
    corpus, key = Path(word).absolute(), how["json_key"]
    folder = Path(args.data_cache_path or corpus.parent, corpus.name + _ENDING)
    is_chat = get(args, "is_instruction_dataset")
    flags = _chat_flags(args) if is_chat else [f"--json-keys={key}"]
    if how["append_eod"]:
        flags.append("--append-eod")
    flags += _tokenizer_flags(args)
    if get(args, "skip_bad_records"):
        flags.append("--skip-bad-records")
    try:
        files = _files_of(corpus)
        output = str(folder / _fingerprint(files, flags, identity))
        prefix = output if is_chat else f"{output}_{key}_document"
        parts = [prefix_of(prefix, x) for x in ("input_ids", "labels")] if is_chat else [prefix]
        if not all(map(_is_complete, parts)):
            notice(f"Tokenizing {corpus} into {prefix}. Later runs reuse it.")
            folder.mkdir(parents=True, exist_ok=True)
            # Not a barrier, which would time out, and would not tell which nodes share the folder.
            with FileLock(f"{output}.lock"):
                if not all(map(_is_complete, parts)):
                    flags += [f"--tokenizer-name-or-path={args.tokenizer_name_or_path}"]
                    flags += [f"--workers={how['workers']}", f"--output-prefix={output}"]
                    _preprocess(corpus, [*flags, "--input", *map(str, files)])
    except OSError as error:
        raise DataError(
            f"Cannot tokenize {corpus} into {folder}: {error}. Name a writable folder with "
            "--data-cache-path, or run `megatron-npu preprocess` first."
        ) from None
    return prefix


def _chat_flags(args: Namespace) -> list[str]:
    flags = ["--is-instruction-dataset"]
    if path := get(args, "chat_template"):
        flags.append(f"--chat-template={path}")
    for name in ("map_keys", "enable_thinking"):
        if (value := get(args, name)) is not None:
            flags.append(f"{flag_of(name)}={json.dumps(value)}")
    return flags


def _files_of(corpus: Path) -> list[Path]:
    if not corpus.is_dir():
        return [corpus]
    files = sorted(p for p in corpus.iterdir() if p.name[0] != "." and p.suffix != _ENDING)
    if not files:
        raise DataError(f"The corpus {corpus} is an empty folder. Correct the data path.")
    return files


def _tokenizer_flags(args: Namespace) -> list[str]:
    switches = "tokenizer_not_use_fast", "trust_remote_code"
    flags = [flag_of(name) for name in switches if getattr(args, name, False)]
    if words := get(args, "tokenizer_kwargs"):
        flags += ["--tokenizer-kwargs", *words]
    return flags


def _identity_of(args: Namespace) -> tuple[Any, ...]:
    tokenizer = load_tokenizer(args)
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else None
    marks = tokenizer("").input_ids, tokenizer.eos_token_id
    identity = rules or sorted(tokenizer.get_vocab().items()), marks
    if not get(args, "is_instruction_dataset"):
        return identity
    own = Path(get(args, "chat_template") or "")
    template = own.read_bytes() if own.is_file() else tokenizer.chat_template
    return *identity, template, tokenizer.special_tokens_map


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
    if status := subprocess.Popen(command).wait():
        reason = "Its message is above." if status > 0 else f"Signal {-status} ended it."
        if corpus.is_dir():
            reason += " The folder must hold the corpus's files alone, and no subfolder."
        raise DataError(f"`megatron-npu preprocess` failed on {corpus}. {reason}")
