"""`megatron-npu preprocess`."""

import gzip
import json
import lzma
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy
import psutil
import pyarrow
import pyarrow.parquet
import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from megatron_npu.data.preprocessing import indexed, pipeline, records
from tests.data import corpus
from tests.data.corpus import json_lines, parquet, preprocess, written
from tests.skips import needs_checkout
from tests.support import run

pytestmark = pytest.mark.host
TEXTS = corpus.sentences(40)
RECORDS = [{"text": text, "id": i + 2**62} for i, text in enumerate(TEXTS)]
CLEAN = json_lines(RECORDS)
MIXED = [*({"text": t, "title": t[:5]} for t in TEXTS), {"text": TEXTS[:3], "title": []}]


@pytest.fixture(autouse=True)
def in_small_pieces(monkeypatch):
    monkeypatch.setattr(pipeline, "_BATCH_CHARACTERS", 200)
    monkeypatch.setattr(indexed, "_BLOCK", 28)


def megatrons_files(files):
    """Megatron's own files, without the record that we write beside each dataset."""
    return {name: data for name, data in files.items() if not name.endswith(".provenance.json")}


@pytest.mark.parametrize("workers", [1, 2])
def test_it_writes_what_megatrons_builder_writes(tmp_path, workers):
    tokenizer, expected = corpus.tokenizer(), tmp_path / "expected"
    expected.mkdir()
    for key in ("text", "title"):
        builder = IndexedDatasetBuilder(f"{expected}/p_{key}_document.bin", dtype=numpy.uint16)
        for record in MIXED:
            texts = record[key] if isinstance(record[key], list) else [record[key]]
            parts = [tokenizer(text).input_ids for text in texts]
            for last in parts[-1:]:
                last.append(tokenizer.eos_token_id)
            builder.add_document([i for part in parts for i in part], [*map(len, parts)])
        builder.finalize(f"{expected}/p_{key}_document.idx")
    flags = f"--append-eod --json-keys text title --workers {workers}"
    assert megatrons_files(preprocess(tmp_path, json_lines(MIXED), flags)) == written(expected)


@needs_checkout
def test_it_writes_what_nvidias_tool_writes(tmp_path):
    flags = "--append-eod --workers 2"  # of several keys, old releases index only the last
    ours = preprocess(tmp_path, json_lines(MIXED), flags)
    (tmp_path / "theirs").mkdir()
    tool = Path(os.environ["MEGATRON_LM_PATH"], "tools", "preprocess_data.py")
    flags += f" --input {tmp_path}/corpus.jsonl --output-prefix {tmp_path}/theirs/p"
    flags += (
        f" --tokenizer-type PretrainedFromHF --tokenizer-name-or-path {corpus.tokenizer_path()}"
    )
    run(sys.executable, "-m", "megatron_npu.run", tool, *flags.split())
    assert megatrons_files(ours) == written(tmp_path / "theirs")


SAVED_AS = {
    "windows.jsonl": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank lines.json": "\n" + CLEAN.replace("\n", "\n \n\n").rstrip(),
    "joined.jsonl": CLEAN.replace("\n{", "\n\ufeff{"),
    "array.json": json.dumps(RECORDS),
    "indented.JSON": "\ufeff\r\n" + json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "lines.txt": "\ufeff" + "\r\n\r\n".join(TEXTS),
    "table.parquet": parquet(RECORDS),
    "excel.csv": "\ufeffid,text,\r\n" + "".join(f'1,"{text}",\r\n' for text in TEXTS) + ",,\r\n",
    "table.tsv": "text\tid\n" + "".join(f"{text}\t1\n" for text in TEXTS),
    "lines.jsonl.gz": gzip.compress(CLEAN.encode()),
    "array.json.xz": lzma.compress(json.dumps(RECORDS).encode()),
    "lines.txt.zst": pyarrow.compress("\n".join(TEXTS).encode(), "zstd", asbytes=True),
}


@pytest.mark.newest
@pytest.mark.parametrize("name", SAVED_AS)
def test_every_form_gives_the_clean_files_result(tmp_path, name):
    actual = preprocess(tmp_path / "other", SAVED_AS[name], name=name.replace(" ", "_"))
    assert actual == preprocess(tmp_path, CLEAN)


@pytest.mark.newest
def test_several_files_follow_each_other(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS[:9]), encoding="utf-8")
    (tmp_path / "b.parquet").write_bytes(parquet(RECORDS[9:]))
    both = preprocess(tmp_path, None, f"--input {tmp_path}/a.txt {tmp_path}/b.parquet")
    assert both == preprocess(tmp_path / "one", CLEAN)


CHAT = "--is-instruction-dataset"
ASKED = {"role": "user", "content": "hi"}


@pytest.mark.newest
@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("c.jsonl", CLEAN + '\n{"text": "a', "--workers 2", "c.jsonl, line 42: broken JSON"),
        ("c.jsonl", CLEAN + '{"body": ""}', "", "line 41: there is no key 'text', only ['body']"),
        ("c.jsonl", '{"text": null}', "", "line 1: 'text' is null"),
        ("c.jsonl", '{"text": "\\ud800"}', "", "line 1: 'text' holds half of a surrogate"),
        ("c.jsonl", '"text"', "", "line 1: a record must be an object"),
        ("c.jsonl", '{"a":' + "[" * 3000, "", "line 1: the record is nested too deeply"),
        ("c.jsonl", '{"a":' + "1" * 4400 + "}", "", "line 1: a number has thousands of digits"),
        ("c.jsonl", CLEAN.encode("utf-16"), "", "line 1: this is not UTF-8"),
        ("c.txt", "a\nété".encode("cp1252"), "", "line 2: this is not UTF-8"),
        ("c.txt", "a\n" + "b" * 5001, "", "line 2: the record has more than"),
        ("c.json", '[{"text": "' + "b" * 200_000, "", "line 1: the record has more than"),
        ("c.json", '[{"text": "a"},\n{"text" "b"}]', "", "line 2: broken JSON after record 1"),
        ("c.json", '[{"text": "a"},\n{"body": "b"}', "", "line 2 (the end of record 2): there is"),
        ("c.json", '[{"text": "a"},\n', "", "broken JSON after record 1"),
        ("c.parquet", parquet([{"body": "a"}]), "", "row 1: there is no key 'text', only ['body']"),
        ("c.jsonl.gz", gzip.compress(CLEAN.encode())[:-20], "", "damaged or cut short"),
        ("c.txt", "a".encode("utf-16-le"), "", "line 1: this holds a NUL"),
        ("c.jsonl", json_lines([{"messages": [ASKED | {"role": "bot"}]}]), CHAT, "role 'bot'"),
        ("c.xlsx", "text\na", "", "Cannot tell the format"),
        ("c.csv", "id;text\n1;a", "", "line 1: the columns seem to be separated by ';'"),
        ("c.csv", "text,text\na,b", "", "two columns are named 'text'"),
        ("c.csv", 'id,text\n1,"a\nb"\n2,a,b', "", "line 4: the row does not fit the header"),
        ("c.csv", 'id,text\n1,"a\n2,b\n', "", "line 2: broken CSV"),
        ("c.csv", "text\nété".encode("cp1252"), "", "line 2: this is not UTF-8"),
        ("c.jsonl", CLEAN, "--enable-thinking", "does not apply without"),
        ("absent.jsonl", None, "", "is not a file"),
        ("c.jsonl", "\n", "", "has no text"),
        ("c.jsonl", CLEAN, "--tokenizer-name-or-path /no/such", "Cannot load the tokenizer"),
        ("c.jsonl", CLEAN, CHAT, "line 1: there is no key 'instruction'"),
        ("c.jsonl", json_lines([{"messages": [ASKED]}]), f"{CHAT} --workers 2", "1: it has no ans"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_named_and_earlier_output_stays(
    tmp_path, monkeypatch, name, content, flags, message
):
    monkeypatch.setattr(records, "LARGEST", 5000)
    earlier = preprocess(tmp_path, '{"text": "earlier"}')
    assert message in preprocess(tmp_path, content, flags, name)
    assert written(tmp_path / "out") == earlier


def learned(folder, record, flags=""):
    """The whole conversation, and the text that has labels."""
    assert isinstance(preprocess(folder, json_lines([record]), f"{CHAT} {flags}"), dict)
    both = [IndexedDataset(f"{folder}/out/p_packed_{x}_document") for x in ("input_ids", "labels")]
    ids, labels = (dataset[0].copy() for dataset in both)
    assert ((labels == ids) | (labels == -100)).all()
    return [corpus.tokenizer().decode(x) for x in (ids, labels[labels >= 0])]


TURNS = [("system", "a"), ("user", "cat"), ("assistant", "sat 猫"), ("user", "dog\nran")]
TURNS += [("assistant", "on the mat")]
WHOLE = "<s>" + "".join(f"<{role}>{text}</s>\n" for role, text in TURNS)
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}


def in_parts(text):
    return [{"type": "text", "text": part} for part in (text[:1], text[1:])]


@pytest.mark.newest
@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": role, "content": text} for role, text in TURNS]},
        {"conversations": [{"from": SPEAKERS[role], "value": text} for role, text in TURNS]},
        {"system": "a", "history": [["cat", "sat 猫"]], "instruction": "dog", "input": "ran"}
        | {"output": "on the mat"},
        {"messages": [{"role": role, "content": in_parts(text)} for role, text in TURNS]},
        {"messages": json.dumps([{"role": role, "content": text} for role, text in TURNS])},
    ],
    ids=["messages", "ShareGPT", "Alpaca", "parts", "JSON in a cell"],
)
def test_only_the_answers_have_labels(tmp_path, record):
    assert learned(tmp_path, record) == [WHOLE, "sat 猫</s>\non the mat</s>\n"]


@pytest.mark.newest
def test_a_prompt_is_context_and_its_completion_is_learned(tmp_path):
    messages = [{"role": role, "content": text} for role, text in TURNS]
    record = {"prompt": messages[:-1], "completion": messages[-1:]}
    assert learned(tmp_path, record) == [WHOLE, "on the mat</s>\n"]
    cells = {key: json.dumps(value) for key, value in record.items()}
    assert learned(tmp_path, cells) == [WHOLE, "on the mat</s>\n"]
    assert learned(tmp_path, {"prompt": "cat", "completion": "sat"})[1] == "sat</s>\n"


@pytest.mark.newest
def test_users_name_their_own_fields(tmp_path):
    keys = '{"prompt":"q","response":"a"}'
    assert learned(tmp_path, {"q": "cat", "a": "sat"}, f"--map-keys {keys}")[1] == "sat</s>\n"
    whole, _ = learned(tmp_path, {"input": "cat", "output": "sat"}, '--map-keys {"prompt":"input"}')
    assert whole.count("cat") == 1
    speakers = {"system": "system", "user": "me", "assistant": "bot"}
    record = {"chat": [{"by": speakers[role], "said": text} for role, text in TURNS]}
    tags = '{"role_tag":"by","content_tag":"said","user_tag":"me","assistant_tag":"bot"}'
    assert learned(tmp_path, record, f'--map-keys {{"messages":"chat","tags":{tags}}}')[0] == WHOLE


@pytest.mark.newest
@pytest.mark.parametrize("workers", [1, 2])
def test_bad_records_are_skipped_on_request_and_counted_by_cause(tmp_path, notices, workers):
    good = [json_lines([record]).encode() for record in corpus.conversations(9)]
    unanswered = json_lines([{"messages": [ASKED]}]).encode()
    bad = [b'{"a": \n', b"[\n", b'"\xff"\n', *[unanswered] * 4, b'{"x": 1}\n', b'{"y": 1}\n']
    mixed = b"".join(a + b for a, b in zip(good, bad, strict=True))
    flags = f"{CHAT} --workers {workers}"
    assert "line 2: broken JSON" in preprocess(tmp_path, mixed, flags)
    clean = preprocess(tmp_path / "clean", b"".join(good), flags)
    assert preprocess(tmp_path, mixed, f"{flags} --skip-bad-records") == clean
    total, most, *others = notices()[0].splitlines()
    assert total.endswith(" 9 bad records were skipped:")
    assert most.startswith("  4: it has no answer to learn")
    assert re.findall(r"line (\d+)", most) == ["8", "10", "12"]
    assert sorted(line[:3] for line in others) == ["  1", "  2", "  2"]


@pytest.mark.newest
def test_it_ends_by_showing_a_sample_and_the_lengths(tmp_path, capsys):
    records = [{"prompt": "\x1b[2J", "completion": " ".join(["cat"] * n)} for n in range(1, 101)]
    preprocess(tmp_path, json_lines(records), CHAT)
    dataset = IndexedDataset(f"{tmp_path}/out/p_packed_labels_document")
    lengths = dataset.sequence_lengths.tolist()
    shown = capsys.readouterr().out
    assert "<s><user>\\x1b[2J</s>\n<assistant>[[cat</s>\n]]" in shown
    assert f"shortest {lengths[0]}, median {lengths[49]}, 90% {lengths[89]}," in shown


@pytest.mark.newest
def test_a_template_that_ends_only_the_whole_conversation(tmp_path):
    template = corpus.TEMPLATE.replace("{% endif %}", "{% else %}<unk>{% endif %}")
    (tmp_path / "template").write_text(template)
    record = {"history": [["cat", "sat"]], "instruction": "dog", "output": "sat"}
    _, answers = learned(tmp_path, record, f"--chat-template {tmp_path}/template")
    assert answers == "sat</s>\nsat</s>\n<unk>"


@pytest.mark.newest
def test_a_tokenizers_code_runs_only_when_trusted(tmp_path, monkeypatch):
    folder, mark = tmp_path / "custom", tmp_path / "ran"
    corpus.tokenizer().save_pretrained(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(
        f"from transformers import PreTrainedTokenizerFast\nopen({str(mark)!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    flags = f"--tokenizer-name-or-path {folder}"
    assert "pass --trust-remote-code" in preprocess(tmp_path, CLEAN, flags)
    assert not mark.exists()
    files = preprocess(tmp_path, CLEAN, f"{flags} --trust-remote-code")
    assert set(files) == {f"p_text_document.{kind}" for kind in ("bin", "idx", "provenance.json")}
    assert mark.exists()


def test_workers_end_when_the_command_is_killed(tmp_path):
    (source := tmp_path / "corpus.jsonl").write_text(CLEAN * 5000, encoding="utf-8")
    flags = f"--input {source} --output-prefix {tmp_path}/p --workers 2 --tokenizer-name-or-path"
    command = [sys.executable, "-m", "megatron_npu", "preprocess", *flags.split()]
    process = psutil.Popen([*command, corpus.tokenizer_path()], stdout=subprocess.PIPE)
    while not any(path.stat().st_size for path in tmp_path.glob(".*.partial")):
        assert process.poll() is None
        time.sleep(0.05)
    workers = process.children()
    assert len(workers) == 2
    process.kill()
    try:
        assert process.communicate(timeout=20)[0] == b""  # the workers hold this pipe too
    except subprocess.TimeoutExpired:
        for worker in workers:
            worker.kill()
        raise
