"""No part of a record is dropped in silence, and no damaged file is read as a shorter one."""

import bz2
import functools
import gzip
import lzma
import os
import signal
import time

import psutil
import pyarrow
import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset

from megatron_npu.data.chat import IGNORED
from megatron_npu.errors import DataError
from tests.data import corpus
from tests.data.corpus import json_lines, preprocess
from tests.harness.launch import RANK_VARIABLES, Launch

pytestmark = pytest.mark.host

CHAT = "--is-instruction-dataset"


def chat(**marks):
    turns = [("user", "the cat"), ("assistant", "sat"), ("user", "a dog"), ("assistant", "ran")]
    messages = [{"role": role, "content": content} for role, content in turns]
    messages[1] |= marks
    return {"messages": messages}


def trained_text(folder):
    labels = IndexedDataset(f"{folder}/out/p_packed_labels_document", mmap=False)[0].tolist()
    return corpus.tokenizer().decode([token for token in labels if token != IGNORED])


@pytest.mark.parametrize(
    ("marks", "text"),
    [
        ({"loss": False}, "ran</s>\n"),
        ({"train": False}, "ran</s>\n"),
        ({"weight": 0}, "ran</s>\n"),
        ({"weight": 0.0, "loss": True}, "ran</s>\n"),
        ({"weight": 1, "loss": True, "train": None}, "sat</s>\nran</s>\n"),
    ],
    ids=str,
)
def test_an_answer_that_is_marked_is_context_only(tmp_path, notices, marks, text):
    plain = preprocess(tmp_path / "plain", json_lines([chat()]), CHAT)
    marked = preprocess(tmp_path, json_lines([chat(**marks)]), CHAT)
    assert trained_text(tmp_path) == text
    assert marked["p_packed_input_ids_document.bin"] == plain["p_packed_input_ids_document.bin"]
    assert notices() == []


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (chat(loss="false"), "loss is 'false'. Only true, false, 1 and 0"),
        (chat(weight=0.5), "weight is 0.5"),
        ({"instruction": "the", "input": 0, "output": "cat"}, "'input' is of the type int"),
        ({"instruction": "the", "system": False, "output": "cat"}, "'system' is of the type bool"),
        ({"messages": chat(loss=False)["messages"][:2]}, "no answer to learn"),
    ],
)
def test_what_cannot_be_honoured_is_named(tmp_path, record, message):
    assert message in preprocess(tmp_path, json_lines([record]), CHAT)


@pytest.mark.parametrize("name", ["corpus.jsonl", "corpus.parquet"])
def test_each_key_that_was_not_read_is_reported_once_with_its_count(tmp_path, notices, name):
    extra = {"Input": "a", "context": "b", "system_prompt": "c"}
    records = [record | extra for record in corpus.conversations(3)]
    content = json_lines(records) if name.endswith("l") else corpus.parquet(records)
    preprocess(tmp_path, content, CHAT, name)
    (report,) = notices()
    assert all(f"'{key}', in 3 of 3 records" in report for key in extra)
    assert "instruction" not in report


def test_so_are_a_messages_keys_a_second_conversation_and_a_texts(tmp_path, notices):
    records = [chat(name="Tom"), chat() | {"instruction": "the", "id": None}, chat()]
    preprocess(tmp_path, json_lines(records), CHAT)
    preprocess(tmp_path, json_lines([{"text": "the", "title": "cat"}]))
    chats, texts = notices()
    assert chats.splitlines()[1:] == [
        "  'name' of a message, in 1 of 3 records",
        "  'instruction', in 1 of 3 records",
    ]
    assert "'title', in 1 of 1 records" in texts


def test_a_template_that_drops_the_system_message_is_reported(tmp_path, notices):
    template = corpus.TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    (tmp_path / "t.jinja").write_text(template)
    preprocess(
        tmp_path,
        json_lines([chat() | {"system": "slowly"}]),
        f"{CHAT} --chat-template {tmp_path}/t.jinja",
    )
    assert "'system', which the chat template does not write, in 1 of 1" in notices()[0]


@pytest.mark.parametrize("suffix", ["bz2", "xz", "gz", "zst"])
def test_a_damaged_second_stream_is_an_error(tmp_path, suffix):
    zstd = functools.partial(pyarrow.compress, codec="zstd", asbytes=True)
    compress = {"bz2": bz2.compress, "xz": lzma.compress, "gz": gzip.compress, "zst": zstd}[suffix]
    texts = [json_lines({"text": x} for x in corpus.sentences(9, seed)).encode() for seed in (0, 1)]
    first, second = map(compress, texts)
    name = f"corpus.jsonl.{suffix}"
    assert preprocess(tmp_path / "a", first + second, name=name) == preprocess(
        tmp_path / "b", b"".join(texts)
    )
    for damaged in (b"\xff" + second[1:], second[:12] + b"\xff" * 9 + second[21:], second[:-9]):
        assert "may be damaged or cut short" in preprocess(tmp_path, first + damaged, name=name)


@pytest.mark.parametrize(
    "change",
    [lambda data: data[: len(data) // 4 * 2], lambda data: data * 2],
    ids=["half", "another"],
)
def test_tokens_that_are_not_their_indexs_are_refused(tmp_path, change):
    preprocess(tmp_path, json_lines({"text": text} for text in corpus.sentences(9)))
    tokens = tmp_path / "out/p_text_document.bin"
    assert len(IndexedDataset(str(tokens.with_suffix("")))) == 9
    tokens.write_bytes(change(tokens.read_bytes()))
    with pytest.raises(DataError, match="cut short, or belongs to another corpus"):
        IndexedDataset(str(tokens.with_suffix("")))


def test_a_killed_worker_ends_the_command(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(corpus.sentences(2000)) * 200)
    words = f"-m megatron_npu preprocess --input {tmp_path}/a.txt --output-prefix {tmp_path}/out/p "
    words += f"--workers 3 --tokenizer-name-or-path {corpus.tokenizer_path()}"
    launch = Launch(1, words.split(), os.environ | RANK_VARIABLES)
    try:
        while len(workers := psutil.Process(launch._ranks[0].pid).children()) < 3:
            time.sleep(0.05)
        time.sleep(0.5)
        workers[0].send_signal(signal.SIGKILL)
        assert launch.wait(30) == 1
        assert "a worker was killed" in launch.output()[1]
    finally:
        launch.close()
    assert not list((tmp_path / "out").iterdir())
