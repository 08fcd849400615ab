"""Tokenize and pack conversations, at two sizes: `python -m benchmarks.chats`."""

import itertools
import json
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy

from benchmarks.preprocess import seconds_and_megabytes
from megatron_npu.data.packing import Packs

FLAGS = "--tokenizer-name-or-path HuggingFaceTB/SmolLM2-135M-Instruct --is-instruction-dataset"
LENGTH = 4096


def write_chats(path, count):
    """Write Python's manual as chats of one to five exchanges, of about 1100 tokens on average."""
    chance, words = numpy.random.default_rng(0), itertools.cycle(" ".join(topics.values()).split())

    def message(role, median):
        text = " ".join(itertools.islice(words, 1 + int(chance.lognormal(numpy.log(median), 0.7))))
        return {"role": role, "content": text}

    with path.open("w") as file:
        for exchanges in chance.integers(1, 6, count):
            pairs = ([message("user", 35), message("assistant", 150)] for _ in range(exchanges))
            print(json.dumps({"messages": sum(pairs, [])}), file=file)  # noqa: RUF017


def lengths_in(index, count):
    return numpy.fromfile(index, "<i4", count, offset=34)  # after the header


def measure():
    """Print the time and the memory of tokenizing, and then the time and the padding of packing."""
    print(f"\nConversations, tokenized by two workers and packed into {LENGTH} tokens")
    with tempfile.TemporaryDirectory() as folder:
        for count in (2_000, 20_000):
            write_chats(corpus := Path(folder, "chats.jsonl"), count)
            flags = f"{FLAGS} --workers 2 --input {corpus} --output-prefix {folder}/p".split()
            command = [sys.executable, "-m", "megatron_npu", "preprocess", *flags]
            seconds, memory = seconds_and_megabytes(command)
            lengths = lengths_in(f"{folder}/p_packed_labels_document.idx", count).clip(max=LENGTH)
            started = time.perf_counter()
            packs = Packs(numpy.arange(count), lengths, LENGTH)
            padding = 1 - lengths.sum() / (len(packs) * LENGTH)
            print(
                f"{count:7} of {lengths.mean():.0f} tokens:{seconds:6.1f} s{memory:5.0f} MB. "
                f"Packing:{time.perf_counter() - started:6.3f} s, with {padding:.2%} of padding",
                flush=True,
            )


if __name__ == "__main__":
    measure()
