"""Time preprocessing: `python -m benchmarks.preprocess`.

With MEGATRON_LM_PATH set, that checkout's tools/preprocess_data.py runs beside ours.
"""

import contextlib
import hashlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import psutil

FLAGS = "--tokenizer-name-or-path openai-community/gpt2 --append-eod --workers 2"
MEGABYTES = (5, 50)


def write_corpus(path, megabytes):
    """Write Python's manual over and over, four paragraphs to a document."""
    paragraphs = itertools.cycle("\n\n".join(topics.values()).split("\n\n"))
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            print(json.dumps({"text": "\n\n".join(itertools.islice(paragraphs, 4))}), file=file)


def seconds_and_megabytes(command, every=0.5):
    """Run a command, and return its time and the peak memory of all its processes.

    Pages that they share are counted once.
    """
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            members = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in members))
        time.sleep(every)
    assert process.returncode == 0, command
    return time.perf_counter() - started, peak / 2**20


def measure():
    """Print each tool's time and memory, and a hash of its output to show that they agree."""
    tools = {"megatron-npu preprocess": ["megatron_npu", "preprocess"]}
    if checkout := os.environ.get("MEGATRON_LM_PATH"):
        script = f"{checkout}/tools/preprocess_data.py"
        tools["NVIDIA's tool"] = ["megatron_npu.run", script, "--tokenizer-type=PretrainedFromHF"]
    print(f"\nPreprocessing, {FLAGS}\n{'':32}{'time':>9}{'memory':>10}  output's hash")
    with tempfile.TemporaryDirectory() as folder:
        for size in MEGABYTES:
            corpus = Path(folder, "corpus.jsonl")
            write_corpus(corpus, size)
            for name, tool in tools.items():
                flags = f"{FLAGS} --input {corpus} --output-prefix {folder}/p".split()
                seconds, memory = seconds_and_megabytes([sys.executable, "-m", *tool, *flags])
                digest = hashlib.sha256()
                for path in sorted(Path(folder).glob("p_*")):
                    digest.update(path.read_bytes())
                    path.unlink()
                row = f"{seconds:7.1f} s{memory:7.0f} MB  {digest.hexdigest()[:12]}"
                print(f"{name:26}{size:3} MB{row}", flush=True)


if __name__ == "__main__":
    measure()
