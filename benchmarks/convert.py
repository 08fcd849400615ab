"""The memory that converting takes, in both directions: `python -m benchmarks.convert`."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.preprocess import seconds_and_megabytes

MAKE = """
import sys, torch
sys.modules["torch_npu"] = None
from transformers import AutoModelForCausalLM, LlamaConfig
shape = dict(hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, num_key_value_heads=4)
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(LlamaConfig(**shape), dtype=torch.bfloat16)
for parameter in model.to_empty(device="cpu").parameters():
    parameter.data.fill_(1)
model.save_pretrained(sys.argv[1])
"""


def measure():
    """Make a 1.1B Llama, and print the time and the memory of converting it there and back."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", MAKE, f"{folder}/0"], check=True)
        size = sum(path.stat().st_size for path in Path(folder, "0").iterdir()) / 2**20
        print(f"\nConverting a Llama of 1.1B parameters in bf16, {size:.0f} MB")
        for step, name in enumerate(("to torch_dist", "to Hugging Face")):
            command = ["megatron_npu", "convert", f"{folder}/{step}", f"{folder}/{step + 1}"]
            seconds, memory = seconds_and_megabytes([sys.executable, "-m", *command], every=0.02)
            print(f"{name:18}{seconds:7.1f} s{memory:7.0f} MB", flush=True)


if __name__ == "__main__":
    measure()
