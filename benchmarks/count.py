"""Count one iteration's operations and host syncs on the emulator: `python -m benchmarks.count`.

With MEGATRON_LM_PATH set, it runs that checkout's own pretrain_gpt.py.
"""

import os
import re
import subprocess
import sys

from megatron_npu.backends import EMULATOR_VARIABLE
from tests.harness.launch import torchrun

COUNT = (
    "--num-layers 4 --hidden-size 128 --ffn-hidden-size 352 --num-attention-heads 8 "
    "--group-query-attention --num-query-groups 2 --seq-length 128 --max-position-embeddings 128 "
    "--micro-batch-size 1 --global-batch-size 4 --bf16 --use-distributed-optimizer "
    "--normalization RMSNorm --swiglu --position-embedding-type rope --disable-bias-linear "
    "--untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0 --mock-data "
    "--tokenizer-type NullTokenizer --vocab-size 4607 --train-iters 4 --lr 1e-3 --log-interval 1 "
    "--eval-iters 0 --eval-interval 1000 --num-workers 0"
)
# Counted once, on Megatron 0.12.1: neither runs on the emulator without changes.
RECORDED = {"Upstream": (2945, 53), "MindSpeed": (1425, 44)}


def count(flags=""):
    """Return the operations and the host syncs from the third iteration's start to the fourth's."""
    script = ["megatron_npu.pretrain_gpt"]
    if checkout := os.environ.get("MEGATRON_LM_PATH"):
        script = ["megatron_npu.run", f"{checkout}/pretrain_gpt.py"]
    command = [sys.executable, "-m", "megatron_npu", "emulate", "--report", "--", *torchrun(1)]
    unset = ("MEGATRON_NPU_BACKEND", "TORCH_DEVICE_BACKEND_AUTOLOAD", EMULATOR_VARIABLE)
    result = subprocess.run(
        [*command, "-m", *script, *f"{COUNT} {flags}".split()],
        env={name: value for name, value in os.environ.items() if name not in unset},
        capture_output=True,
        text=True,
    )
    found = re.search(r"step 3 to step 4: (\d+) operations, (\d+) host syncs", result.stderr)
    if result.returncode or not found:
        raise RuntimeError(result.stderr[-6000:])
    return int(found[1]), int(found[2])


def measure():
    """Print our counts beside the recorded ones, and return them by side."""
    counts = {f"{name} (recorded)": row for name, row in RECORDED.items()}
    counts["megatron_npu"] = count()
    more = {"megatron_npu, 40 micro-batches": count("--global-batch-size 40")}
    print(f"Count workload, one iteration on the emulator\n{'':34}{'operations':>11}{'syncs':>7}")
    for name, (operations, waits) in (counts | more).items():
        print(f"{name:34}{operations:11}{waits:7}")
    return counts


if __name__ == "__main__":
    measure()
