"""--handler-name on raw text, against the tokenizer itself."""

import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset

from megatron_npu.errors import DataError, UnsupportedError
from tests.data import corpus
from tests.skips import needs_training
from tests.training.scripts import data_flags
from tests.training.test_arguments import parse  # noqa: F401

pytestmark = [needs_training, pytest.mark.host]
TEXTS = corpus.sentences(6)


@pytest.fixture
def raw(tmp_path):
    path = tmp_path / "corpus.jsonl"
    path.write_text(corpus.json_lines({"text": text} for text in TEXTS), encoding="utf-8")
    return path


@pytest.fixture
def start(parse):  # noqa: F811
    tokenizer = "--tokenizer-type PretrainedFromHF --tokenizer-name-or-path"
    ours = f"--handler-name GeneralPretrainHandler {tokenizer} {corpus.tokenizer_path()}"
    return lambda flags: parse(f"{ours} {flags}")


def documents(prefix):
    dataset = IndexedDataset(prefix)
    return [dataset[i].tolist() for i in range(len(dataset))]


def test_a_folder_in_a_blend_is_tokenized_in_order(start, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    (folder / ".DS_Store").touch()
    for name, texts in (("b", TEXTS[2:]), ("a", TEXTS[:2])):
        (folder / f"{name}.parquet").write_bytes(corpus.parquet([{"body": t} for t in texts]))
    indexed = data_flags().split()[1]
    flags = "--json-keys body --append-eod --workers 2 --tokenizer-kwargs eos_token <user>"
    blend = start(f"--data-path 1 {indexed} 0.5 {folder} --data-cache-path {tmp_path}/c {flags}")
    *untouched, prefix = blend.data_path
    assert untouched == ["1", indexed, "0.5"]
    assert Path(prefix).parent == tmp_path / "c/parts.tokenized"
    tokenizer = corpus.tokenizer()
    end = tokenizer.convert_tokens_to_ids("<user>")
    assert documents(prefix) == [[*tokenizer(text).input_ids, end] for text in TEXTS]


def test_the_result_is_reused_until_something_changes(start, raw, tmp_path):
    tokenizer = shutil.copytree(corpus.tokenizer_path(), tmp_path / "tokenizer")
    flags = f"--data-path {raw} --tokenizer-name-or-path {tokenizer}"
    [prefix] = start(flags).data_path
    assert documents(prefix) == corpus.tokenizer()(TEXTS).input_ids
    with mock.patch.object(subprocess, "Popen") as process:
        process.return_value.wait.return_value = 0
        assert start(f"{flags}/ --workers 2 --seq-length 16").data_path == [prefix]
        process.assert_not_called()
        prefixes = {prefix, *start(f"{flags} --append-eod").data_path}
        (longer := corpus.tokenizer()).add_tokens(["the cat"])
        longer.save_pretrained(tokenizer)
        prefixes.update(start(flags).data_path)
        raw.write_bytes(raw.read_bytes() * 2)
        prefixes.update(start(flags).data_path)
    assert len(prefixes) == 4


def test_a_bad_record_is_named_and_leaves_no_dataset(start, raw, capfd):
    raw.write_text('{"text": "the cat"}\n{"text": 3}\n')
    with pytest.raises(DataError, match="message is above"):
        start(f"--data-path {raw}")
    assert "corpus.jsonl, line 2: 'text' is of the type int" in capfd.readouterr().err
    assert {path.suffix for path in Path(f"{raw}.tokenized").iterdir()} <= {".lock"}


@pytest.mark.parametrize(
    ("flags", "error", "message"),
    [
        ("--handler-name MOSSInstructionHandler", UnsupportedError, "preprocess"),
        ("--handler-name AlpacaStylePairwiseHandler", UnsupportedError, "ms-swift"),
        ("--stage dpo", UnsupportedError, "ms-swift"),
        ("--is-instruction-dataset", UnsupportedError, "preprocess"),
        ("--workers 0", UnsupportedError, "at least 1"),
        ("--tp-2d", UnsupportedError, "2D tensor parallelism"),
        ("--data-cache-path {raw}", DataError, "writable folder"),
        ("--data-path {raw.parent}/empty", DataError, "empty folder"),
    ],
)
def test_what_is_refused_is_not_tokenized(start, raw, flags, error, message):
    (raw.parent / "empty").mkdir()
    with pytest.raises(error, match=message):
        start(f"--data-path {raw} {flags.format(raw=raw)}")
    assert not list(raw.parent.glob("*.tokenized"))


def test_its_flags_say_when_there_is_nothing_to_tokenize(start, notices):
    start(f"{data_flags()} --append-eod")
    assert any("--append-eod has no effect" in notice for notice in notices())
