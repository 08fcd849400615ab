"""Record a release's interface and examples of what it stores: `tox -e mc21-record -- COMMIT`.

Run it on that commit's source, once. A record is never edited: later versions must fit it.
"""

import sys
import tempfile
from pathlib import Path

import yaml

import megatron_npu

megatron_npu.exec_adaptation()

from tests.promises import examples, interface  # noqa: E402


def record(commit):
    destination = examples.RECORDS / commit / examples.MEGATRON
    if destination.exists():
        sys.exit(f"{destination} exists, and a record is never rewritten.")
    with tempfile.TemporaryDirectory(prefix="record") as scratch:
        (folder := Path(scratch, "examples")).mkdir()
        examples.write_examples(folder)
        destination.mkdir(parents=True)
        examples.pack(folder, destination)
    parts = {part: interface.describe(part) for part in interface.PARTS}
    (destination / interface.RECORD).write_text(yaml.safe_dump(parts, width=100))


if __name__ == "__main__":
    record(*sys.argv[1:])
