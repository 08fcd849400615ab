"""The memory that converting takes, in both directions: `python -m benchmarks.convert`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.preprocess import seconds_and_megabytes

MAKE = """
import json, sys, torch
sys.modules["torch_npu"] = None
from transformers import AutoConfig, AutoModelForCausalLM
with torch.device("meta"):
    config = AutoConfig.for_model(**json.loads(sys.argv[2]))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
for tensor in model.to_empty(device="cpu").state_dict().values():
    tensor.fill_(1)
model.save_pretrained(sys.argv[1])
"""
SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "vocab_size": 32000}
MODELS = {
    "a Llama": {"model_type": "llama", "num_hidden_layers": 22, "num_key_value_heads": 4},
    "a DeepSeek-V3 with 256 experts": {"model_type": "deepseek_v3", "num_hidden_layers": 3}
    | {"first_k_dense_replace": 1, "moe_intermediate_size": 384}
    | {"num_attention_heads": 16, "num_key_value_heads": 16},
}


def measure():
    """Make each model, and print the time and the memory of converting it there and back."""
    for model, config in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            making = [sys.executable, "-c", MAKE, f"{folder}/0", json.dumps(SHAPE | config)]
            subprocess.run(making, check=True)
            size = sum(path.stat().st_size for path in Path(folder, "0").iterdir()) / 2**20
            print(f"\nConverting {model} in bf16, {size:.0f} MB")
            for step, name in enumerate(("to torch_dist", "to Hugging Face")):
                paths = f"{folder}/{step}", f"{folder}/{step + 1}"
                command = [sys.executable, "-m", "megatron_npu", "convert", *paths]
                seconds, memory = seconds_and_megabytes(command, every=0.02)
                print(f"{name:18}{seconds:7.1f} s{memory:7.0f} MB", flush=True)


if __name__ == "__main__":
    measure()
