"""A small tokenizer, texts and conversations, made here so that no test needs the network."""

import contextlib
import functools
import io
import json
import random
import signal
import tempfile
from pathlib import Path
from unittest import mock

from megatron_npu.cli.main import main

WORDS = "the a cat dog sat ran on under mat tree été 猫 🙂 and then slowly".split()  # noqa: SIM905
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def sentences(count, seed=0, longest=30):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=chance.randint(1, longest))) for _ in range(count)]


def conversations(count, longest=12):
    pairs = zip(sentences(count, 1, longest), sentences(count, 2, longest), strict=True)
    return [{"instruction": question, "output": answer} for question, answer in pairs]


@functools.cache
def _tokenizer_folder():
    from tokenizers import ByteLevelBPETokenizer, processors
    from transformers import PreTrainedTokenizerFast

    folder, bpe = tempfile.TemporaryDirectory(prefix="tokenizer"), ByteLevelBPETokenizer()
    marks = ["<unk>", "<s>", "</s>", "<user>", "<assistant>", "<system>"]
    bpe.train_from_iterator(sentences(50), 320, special_tokens=marks, show_progress=False)
    bpe.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder.name)
    return folder


def tokenizer_path():
    return _tokenizer_folder().name


def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tokenizer_path())


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def parquet(rows):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), 7)
    return file.getvalue()


def preprocess(folder, content, flags="", name="corpus.jsonl"):
    """Return the command's message if it fails, and else the bytes of each file that it wrote."""
    source, output = Path(folder, name), Path(folder, "out")
    if content is not None:
        source.parent.mkdir(exist_ok=True)
        source.write_bytes(content.encode() if isinstance(content, str) else content)
    command = f"preprocess --input {source} --output-prefix {output}/p {flags}".split()
    with contextlib.redirect_stderr(io.StringIO()) as errors, mock.patch.object(signal, "signal"):
        status = main([command[0], "--tokenizer-name-or-path", tokenizer_path(), *command[1:]])
    return errors.getvalue() if status else written(output)


def written(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*") if path.is_file()}
